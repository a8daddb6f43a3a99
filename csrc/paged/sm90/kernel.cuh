// Paged attention on Hopper: one block to an SM, for one part of the line.
//
//     walker -> pieces -> three copiers -> tiles (-> four wideners) -> eight attenders
//
// Copies run on across pieces, so memory stays busy while results are written. A decode is bound by
// memory. A prefill is bound by the products, and runs beside the decodes on other SMs.
#pragma once

#include "paged/sm90/attender.cuh"
#include "paged/sm90/copier.cuh"
#include "paged/sm90/turns.cuh"
#include "paged/sm90/walker.cuh"

namespace fmla::paged {

// The next piece's queries arrive while the last one's results are written, if registers allow.
template <class Shape>
FMLA_DEVICE void attend(const Arguments& args, Memory<Shape>& memory, int warp) {
  PieceQueue& queue = memory.queue;
  typename Memory<Shape>::Stage stage;
  Sums<Shape> sums;
  PieceQueue::Cursor next, last;
  uint32_t widened = 0;
  for (bool first = true;; first = false, next.advance()) {
    const bool more = queue.wait_for_piece(next);
    const Piece& piece = queue.pieces[next.entry()];
    QueryRows<Shape> queries{};  // left unset, its registers would be held all round the loop
    const auto load = [&] {
      const Seat seat(args.work, piece.item, warp);
      queries.load_factors(args, piece.item, seat);
      if (!has_staged_queries<Shape>(piece)) queries.load(args.work.results, piece.item, seat);
    };
    if (!Shape::kCrowded && more) load();
    if (!first) {
      const Piece& done = queue.pieces[last.entry()];
      sums.finish(args, memory.exchange, done, warp);
      memory.recorder.when_on(args.timeline, [&] {
        memory.recorder.end_item(args.timeline, args.work.results.q, done.item.request,
                                 done.end_tile - done.begin_tile);
      });
      queue.release(last);
    }
    if (!more) return;
    if (Shape::kCrowded) load();
    if (has_staged_queries<Shape>(piece)) {
      memory.stages.wait_for_contents(stage);
      queries.read(memory.keys(stage), warp);
      stage.advance();
    }
    queries.convert(args.work.results.q.dtype);
    queries.park(memory.exchange.own(warp));
    if constexpr (Shape::kGroupProducts) {
      if (Shape::kWidens && any_lane(!args.work.has_few_rows(piece.item.request))) {
        Widened<Shape>::begin_piece(queue, next);
      }
      if (any_lane(is_shared(piece))) {
        const GroupProducts<Shape, Shape::kSharedTokens> products(queries, memory, piece, warp,
                                                                  true, widened);
        attend_in_turns(args, memory, piece, warp, queries, sums, products, stage);
        continue;
      }
      if (!any_lane(args.work.has_few_rows(piece.item.request))) {
        attend_apart(
            args, memory, piece, warp, queries, sums,
            GroupProducts<Shape, Shape::kGroupTokens>(queries, memory, piece, warp, false, widened),
            stage);
        continue;
      }
    }
    attend_apart(args, memory, piece, warp, queries, sums,
                 WarpProducts<Shape>(queries, memory.exchange.own(warp)), stage);
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    paged_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) std::byte shared[];
  auto& memory = *static_cast<Memory<Shape>*>(held_in_register(shared));
  static_assert(sizeof(memory) <= kSharedBytes, "exceeds Hopper's shared memory per block");

  const int warp = warp_id();
  if (elect_lane()) {
    memory.stages.init(warp, Filler<Shape>::kArrivals, kAttenders);
    memory.queue.init(warp, Shape::kThreads / kWarpSize - 1);
    if constexpr (Shape::kWidens) {
      memory.wide_keys.init(warp, kGroupWarps * kWarpArrivals, kAttenders);
      memory.wide_values.init(warp, kGroupWarps * kWarpArrivals, kAttenders);
    }
    if (warp < Shape::kStages) memory.landed[warp].init(1);
    if (warp < kCopiers) memory.begun[warp].init(1);
    if (warp == kWarps - 3) memory.start.init();
    fence_for_async_units();
    if (warp == kWarps - 2 && args.boxes) prefetch_map(args.key_map);
    if (warp == kWarps - 1 && args.boxes && args.values.has_long_lines())
      prefetch_map(args.value_map);
  }
  sync_warp();
  warm_arguments(args);
  if (warp == kWarps - 3 && args.memo.filled) memory.start.recall(args.opening());
  const bool finds =
      warp >= kGroupWarps && warp < kWarps && args.follows_line() && !args.memo.filled;
  const auto meet = [] { sync_threads<0, Shape::kThreads>(); };
  finds ? memory.start.template find<Shape::kManyRows>(args.work, args.order.own_part(), meet)
        : meet();

  constexpr int kGroups = Shape::kThreads / kGroupThreads;
  constexpr int kLaunched = 65536 / Shape::kThreads / 8 * 8;
  if (warp < kGroupWarps) {
    set_registers<kLaunched,
                  kGroups * kLaunched - 2 * Shape::kAttenderRegisters - Shape::kWidenerRegisters>();
    if (warp == kCopiers) {
      walk<Shape::kManyRows>(args, memory.start, memory.queue);
    } else {
      Copier<Shape>(args, memory).run(warp_id());
    }
  } else if (Shape::kWidens && warp >= kWarps) {
    if constexpr (Shape::kWidens) {
      set_registers<kLaunched, Shape::kWidenerRegisters>();
      Widener<Shape>::run(args.work, memory);
    }
  } else {
    wait_for_previous_kernel();
    memory.recorder.when_on(args.timeline, [&] { memory.recorder.begin(args.timeline); });
    set_registers<kLaunched, Shape::kAttenderRegisters>();
    attend(args, memory, warp - kGroupWarps);
  }
}

// How a call is shared out, and the merge of the items that it cuts.
Work work_of(const PagedAttentionParams& p);
PartOrder order_of(const PagedAttentionParams& p, const Work& work);
bool repays_prefetch(const PagedAttentionParams& p, const Work& work);
bool paces_tiles(const PagedAttentionParams& p, const Work& work);
void launch_merge(const PagedAttentionParams& p, const Work& work, Stream stream);

template <class Shape>
void launch_shape(const PagedAttentionParams& p, const Work& work, Stream stream) {
  Arguments args{work, order_of(p, work), p.memo, Deal(p, work), Scoring(p)};
  args.keys = Shape::Keys::describe(args.key_map, p.keys, p);
  args.values = Shape::Values::describe(args.value_map, p.values, p);
  args.boxes = args.keys.boxes && args.values.boxes;
  args.gathers = may_gather(p);
  args.streams = (args.boxes ? Shape::kNarrow : args.gathers) && !args.scoring.token_scales;
  args.paces = paces_tiles(p, work);
  args.box_rows = box_rows(p, Shape::kRows);
  args.prefetches = args.boxes && repays_prefetch(p, work);
  args.timeline = p.timeline;
  if (args.deal.pieces) launch_listing(work, args.deal, stream);
  if (work.tiling.dealt_parts && !p.memo.filled) launch_roster(p, work, stream);
  launch<paged_kernel<Shape>>({.grid = dim3(work.results.parts),
                               .threads = Shape::kThreads,
                               .shared_bytes = sizeof(Memory<Shape>)},
                              args, stream);
  if (work.results.records) launch_merge(p, work, stream);
}

// A call with no options has a kernel of its own, with less code to fetch and more free registers,
// where that repays the time to compile one.
template <class Number, int kKeys, int kValues, bool kManyRows>
void launch_options(const PagedAttentionParams& p, const Work& work, Stream stream) {
  if constexpr (std::is_same_v<Number, E4m3> || (kManyRows && !std::is_same_v<Number, Int8>)) {
    if (const Scoring scoring(p); scoring.plain() && !scoring.token_scales) {
      using Lean = Shape<Number, kKeys, kValues, Rows, Rows, kManyRows, false>;
      return launch_shape<Lean>(p, work, stream);
    }
  }
  launch_shape<Shape<Number, kKeys, kValues, Rows, Rows, kManyRows>>(p, work, stream);
}

// So has a call of few rows. It starts sooner, and no wideners take the room of tiles.
template <class Number, int kKeys, int kValues>
void launch_rows(const PagedAttentionParams& p, Stream stream) {
  const Work work = work_of(p);
  if (p.q.queries * p.q.group > work.tiling.few_rows) {
    return launch_options<Number, kKeys, kValues, true>(p, work, stream);
  }
  launch_options<Number, kKeys, kValues, false>(p, work, stream);
}

// Every layout has a kernel at a width of 128.
template <class Number>
void launch_layouts(const PagedAttentionParams& p, Stream stream) {
  if (p.keys.channels != 128 || p.values.channels != 128) {
    throw std::invalid_argument("there is no native kernel for the widths of this paged cache");
  }
  if (!p.values.along_tokens) return launch_rows<Number, 128, 128>(p, stream);
  if (p.keys.channel_stride_bytes == kRunBytes) {
    return launch_shape<Shape<Number, 128, 128, Rows, Columns>>(p, work_of(p), stream);
  }
  launch_shape<Shape<Number, 128, 128, Packed, Columns>>(p, work_of(p), stream);
}

template <class Number>
void launch_widths(const PagedAttentionParams& p, Stream stream) {
  const bool rows = !p.values.along_tokens && p.keys.channel_stride_bytes == kRunBytes &&
                    p.values.channel_stride_bytes == kRunBytes;
  const auto has = [&](int keys, int values) {
    return rows && p.keys.channels == keys && p.values.channels == values;
  };
  if (has(64, 64)) return launch_rows<Number, 64, 64>(p, stream);
  if (has(192, 128)) return launch_rows<Number, 192, 128>(p, stream);
  if (has(192, 192)) return launch_rows<Number, 192, 192>(p, stream);
  if (has(256, 256)) return launch_rows<Number, 256, 256>(p, stream);
  launch_layouts<Number>(p, stream);
}

// Each is compiled apart.
void launch_bfloat16(const PagedAttentionParams& p, Stream stream);
void launch_float16(const PagedAttentionParams& p, Stream stream);
void launch_e4m3(const PagedAttentionParams& p, Stream stream);
void launch_int8(const PagedAttentionParams& p, Stream stream);

}  // namespace fmla::paged
