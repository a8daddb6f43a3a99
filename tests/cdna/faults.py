"""The ordinary tests that cover the kinds of fault for which attention kernels are known.

By file. A line is a test's name, and then any of its parameters' ids that are to be taken alone.
"""

import pytest

_TESTS = {
    "decode_values": """
        the_tail_of_a_page_is_not_read h_q16 page_size64
        padding_requests_are_written_as_empty h_q16
        a_table_or_cache_without_pages h_q16
        causal_rows_with_no_key_are_empty h_q16
        three_query_tokens
        lengths_beside_tile_edges
        every_token_of_odd_pages_counts_once
        splits_merge_by_their_share_of_the_tokens
        the_lse_of_shards_merges_in_base_e
        extreme_scores h_q16
        nan_in_one_head_stays_there h_q20
        nan_in_one_request_stays_there h_q16
        the_tokens_of_negative_pages_are_skipped h_q16 page_size16 causal
    """,
    "decode_plans": """
        any_plan_gives_the_right_answer shorter_lengths
        any_plan_gives_the_right_answer any_integers
        any_plan_gives_the_right_answer flash_mla
        a_plan_made_before_the_requests_grew tensors
        a_one_row_plan_never_splits
    """,
    "decode_layouts": """
        nothing_is_written_beside_out axis2 h_q1
        nothing_is_written_beside_out axis2 h_q20
        strided_caches layer_of_a_pool 16 64
        strided_queries_tables_and_results h_q16 q_heads
    """,
    "decode_device_errors": """
        a_kernel_gives_nan_for_that_request_alone 16 64 last_page_is_far_past_the_cache
        a_kernel_gives_nan_for_that_request_alone 16 64 length_is_the_largest_int32
    """,
    "decode_calls": """
        int64_tables_and_lengths
        a_query_in_two_parts h_q16 d576
    """,
    "quantized_decode": """
        the_tail_of_a_page_is_not_read h_q16
        every_code h_q16
        every_fnuz_code
        the_codes_that_tell_e4m3fn_from_fnuz
        the_codes_that_tell_fnuz_from_e4m3fn
        a_scale_for_each_request h_q16 both
    """,
    "aiter_mla": """
        ragged_queries h_q4 causal bf16
        garbage_lists_stay_in_bounds h_q4 bound2147483648
    """,
    "sparse_values": """
        invalid_indices_are_skipped
        only_the_last_of_many_indices_is_valid h_q16 decode
        lengths_are_clamped_to_the_list
        a_list_without_columns_or_a_cache_without_pages decode
        a_sink_scales_the_output_and_stays_out_of_lse h_q16 decode
        extreme_scores power40 decode
        scales_that_vary_between_tokens_and_groups h_q16
    """,
    "sparse_shapes": """
        any_topk decode topk1
        any_topk decode topk65
        any_head_count prefill h_q20
    """,
    "paged_faults": """
        nan_in_the_tail_of_a_page
        padding_requests
        a_table_without_columns_and_a_cache_without_pages
        the_tokens_of_a_negative_page_are_skipped
        causal_rows_with_no_key
        an_odd_query_length
        lengths_around_the_edges_of_tiles
        odd_page_sizes page_size61
        extreme_scores
        odd_head_counts_leave_guards_and_other_heads_alone
        a_batch_invariant_request_has_the_same_bits_anywhere
        an_impossible_request
    """,
}


def _wanted():
    for file, lines in _TESTS.items():
        for name, *ids in map(str.split, lines.strip().splitlines()):
            yield f"test_{file}.py", f"test_{name}", set(ids)


FILES = [f"tests/test_{file}.py" for file in _TESTS]


def chosen(items, most=None):
    """Of pytest's items, up to `most` for each line. A line that matches none is an error."""
    taken, missing = [], []
    for file, name, ids in _wanted():
        named = [item for item in items if (item.path.name, item.originalname) == (file, name)]
        found = [item for item in named if ids <= set(item.callspec.id.split("-"))]
        taken += found[:most]
        if not found:
            missing.append(f"{file} has no {name} with {ids}")
    if missing:
        raise pytest.UsageError(*missing)
    return taken
