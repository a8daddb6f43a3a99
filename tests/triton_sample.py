"""The Triton tests that a GPU with native kernels runs without `--all-triton`.

Each attention kernel takes about ten seconds to compile, and the tests reach nearly two hundred.
"""

from fnmatch import fnmatch

_SAMPLE = {
    # Triton has the only kernels for these, and they are small.
    "cache_writers": ["*"],
    "paged_writers": ["*"],
    "formats": ["writing_*", "*quantizing_*"],
    "merge": ["*"],
    "schedule": ["*"],
    # These launch nothing.
    "bad_input": ["decode", "planning"],
    # Each kind of attention kernel.
    "decode_shapes": ["other_latent_sizes"],
    "decode_streams": ["a_graph_follows_changed_inputs"],
    "quantized_decode": ["fnuz", "another_latent_size"],
    "aiter_mla": ["a_graph_follows_changed_lists"],
    "sparse_shapes": ["other_formats", "prefill_with_*"],
    "paged_calls": ["prefill_mixed_with_decode", "all_options_together"],
    "paged_hygon": ["1_*"],
    "paged_variants": ["the_tree_mask_example"],
    "batch_invariance": ["dense", "sparse", "paged"],
}
_ONLY_TRITON = ("triton_backend", "triton_paged")


def is_left_out(item):
    file, test = item.path.stem.removeprefix("test_"), item.originalname.removeprefix("test_")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    backends = [value for name, value in parameters.items() if name.endswith("backend")]
    if not item.get_closest_marker("gpu") or not ("triton" in backends or file in _ONLY_TRITON):
        return False
    return not any(fnmatch(test, pattern) for pattern in _SAMPLE.get(file, []))
