// The attention kernel for a latent cache on CDNA: one block of four waves to a CU, for one part of
// the plan. A Source says where a request's tokens are, and a Storage how one is stored.
//
// A step's tokens are written to LDS once, as 16-bit numbers, and serve as keys and as values.
// Twice as many would not fit 64 KiB.
#pragma once

#include "common/cdna_loop/attention.cuh"
#include "common/cdna_loop/flight.cuh"
#include "common/cdna_loop/queries.cuh"
#include "common/cdna_loop/waves.cuh"
#include "common/listing.cuh"
#include "common/record.cuh"

namespace fmla {

constexpr int kRopeWidth = 64;

template <class Storage, int kRows, class Source>
class LatentLoop {
  using Element = typename Storage::Element;
  using Block = Waves<kRows>;
  static constexpr int kSliceChannels = kValueWidth / Block::kSlices;

 public:
  struct Memory {
    Tile<kValueWidth + kRopeWidth> tile;
    typename Block::Exchange exchange;
    Marks marks;
    int4 exponents;  // of the largest block-scaled number that each wave has had
    ShareFinder<kBlockWaves> finder;
    Segment segment;
    Parked<LoopArguments<Source>> arguments;
  };

  FMLA_DEVICE LatentLoop(Memory& memory, const Place& place)
      : args_(memory.arguments.get()), q_(args_.results.q), memory_(memory), place_(place) {}

  // Attends to a request's tiles from `first_tile` on, to `end_tile` or, if that is 0, its end.
  FMLA_DEVICE void run(int request, int first_tile, int end_tile, int slot) {
    const Segment segment = args_.source.segment(request);
    __syncthreads();  // the last segment is done with
    if (threadIdx.x == 0) memory_.segment = segment;
    __syncthreads();
    const uint32_t length = max(segment.length, 0), first = first_tile * kTileTokens;
    end_ = uniform(end_tile ? min<uint32_t>(uint32_t{kTileTokens} * end_tile, length) : length);

    entry_ = look_up(first);

    const RowGrid& grid = args_.results.grid;
    const Row row = grid.row(place_, segment.destination.request, Block::row());
    const float k_scale = element_or(args_.results.options.k_scale, request, 1.f);
    const float q_scale = element_or(args_.results.options.q_scale, request, 1.f);
    factor_ = q_.scale * kLog2E * q_scale * k_scale * load_queries(row);
    visible_ = segment.visible + grid.query_of(place_, Block::row()) - kLaneTokens * quarter_id();
    idle_ = Block::kSlices == 1 && !any_lane(row.live);

    take_steps<Flight<Storage>>(
        first, end_, [&](auto& flight, uint32_t token) { request_step(flight, token); },
        [&](auto& flight, uint32_t token) { step(flight, token); });

    if (segment.length < 0) rows_.softmax.sum = kNan;
    const float unit = rows_.settle() * k_scale * power_of_two(unit_);
    if (slot > Partials::kWhole) {
      store_piece(slot * kRows + Block::row(), unit);
    } else if (row.live) {
      store_whole(row, unit);
    }
  }

 private:
  static constexpr bool kBlockScaled = Flight<Storage>::kBlockScaled;
  // A wave's products of Q K^T: those of its slice, then its turns at the two of RoPE.
  static constexpr int kOwnProducts = kSliceChannels / kInnerTerms;
  static constexpr int kRopeProducts = Storage::kChunks * 64 == kValueWidth ? 0
                                       : Block::kSlices == 1                ? 2
                                                                            : 1;

  static FMLA_DEVICE int first_channel() { return Block::slice() * kSliceChannels; }
  static FMLA_DEVICE int rope_channel(int turn) { return (Block::slice() + turn) * kInnerTerms; }

  FMLA_DEVICE bool takes_rope() const { return has_rope_ && rope_channel(0) < kRopeWidth; }

  FMLA_DEVICE int look_up(uint32_t first) const {
    const uint32_t token = first + token_id();
    return token < end_ ? load_global<int>(args_.source.entry(memory_.segment, token)) : -1;
  }

  // Loads return in order, so the next step's entry goes ahead of this step's tokens.
  FMLA_DEVICE void request_step(Flight<Storage>& flight, uint32_t first) {
    const Token token =
        args_.source.locate(memory_.segment, first + token_id(), entry_, place_.cache_head);
    entry_ = look_up(first + kStepTokens);
    flight.request(token, static_cast<const std::byte*>(q_.nope.data), has_rope_);
    keep_order();
  }

  FMLA_DEVICE float load_queries(const Row& row) {
    return queries_.load(q_.dtype, [&](int product, int bytes) {
      if (product >= kOwnProducts && takes_rope()) {
        return query_at(q_.rope, row, rope_channel(product - kOwnProducts), bytes);
      }
      return query_at(q_.nope, row, first_channel(), bytes) +
             product % kOwnProducts * kInnerTerms * bytes;
    });
  }

  FMLA_DEVICE void step(Flight<Storage>& flight, uint32_t first) {
    const int previous_unit = unit_;
    if constexpr (kBlockScaled) post_unit(flight);
    __syncthreads();  // the tile is free
    if constexpr (kBlockScaled) unit_ = uniform(largest_of(load_shared(memory_.exponents)));
    flight.land(memory_.tile.token(token_id()), format_, unit_);
    if (piece_id() == 0) memory_.marks.of_token[token_id()] = flight.mark();
    request_step(flight, first + kFlights * kStepTokens);
    __syncthreads();  // the tile is in
    if (idle_ || first >= end_) return;

    float scores[kLaneTokens];
    score(scores);
    if (cap_ > 0) apply_cap(scores, cap_);
    const uint2 marks = memory_.marks.own();
    const int visible = visible_ - first;
    if (any_lane(marks.x | marks.y || visible < kLaneTokens)) {
      rows_.mask(scores, marks, [&](int token) { return token < visible; });
    }
    rows_.weigh(scores, power_of_two(previous_unit - unit_));
    rows_.output.add(memory_.tile, first_channel(), pack_8<Element>(scores));
  }

  // The unit rises until the whole step fits float16. It never falls, so what has been summed only
  // ever shrinks.
  FMLA_DEVICE void post_unit(const Flight<Storage>& flight) const {
    int unit = max(unit_exponent(flight.exponent()), unit_);
    if (any_lane(unit > unit_)) unit = over_lanes(unit, max<int>);
    if (lane_id() == 0) reinterpret_cast<int*>(&memory_.exponents)[warp_id()] = unit;
  }

  FMLA_DEVICE void score(float (&scores)[kLaneTokens]) const {
    Scores sums;
#pragma unroll
    for (int i = 0; i < kOwnProducts; ++i) {
      sums.add<Element>(memory_.tile, first_channel() + i * kInnerTerms, queries_.pieces[i]);
    }
    if (takes_rope()) {
#pragma unroll
      for (int turn = 0; turn < kRopeProducts; ++turn) {
        sums.add<Element>(memory_.tile, kValueWidth + rope_channel(turn),
                          queries_.pieces[kOwnProducts + turn]);
      }
    }
    const float factor = factor_ * power_of_two(unit_);
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) scores[t] = rounded_product(sums[t], factor);
    memory_.exchange.add_slices(scores);
  }

  FMLA_DEVICE void store_whole(const Row& row, float unit) const {
    const ScoreOptions& options = args_.results.options;
    const float sink = element_or(options.sink, row.head, -kInfinity);
    if (Block::leads_row()) {
      rows_.softmax.store_statistics(q_, row);
      if (options.max_logits) options.max_logits[row.offset(q_.lse)] = rows_.softmax.max * kLn2;
    }
    rows_.output.store(q_.out_dtype, row.in(q_.out) + first_channel(),
                       rows_.softmax.normaliser(sink) * unit);
  }

  // Padding rows are stored too: there is room, and the combine never reads them.
  FMLA_DEVICE void store_piece(int index, float unit) const {
    const Partials& partials = args_.results.partials;
    const int at = index * kValueWidth + first_channel();
    const float factor = rows_.softmax.normaliser() * unit;
    if (Block::leads_row()) partials.lse[index] = rows_.softmax.log2_sum();
    if (q_.out_dtype == Dtype::kFloat16) {
      return rows_.output.store(reinterpret_cast<float*>(partials.out) + at, factor);
    }
    const float largest = memory_.exchange.largest_of_row(rows_.output.largest()) * factor;
    // A power of two short of float16's limit, so that rounding cannot reach it.
    const int exponent = unit_exponent(exponent_above(largest) + 1);
    if (Block::leads_row()) {
      for (int i = 0; i < Partials::kRowUnits; ++i) {
        partials.units[index * Partials::kRowUnits + i] = power_of_two(exponent);
      }
    }
    rows_.output.template store<Float16>(reinterpret_cast<uint16_t*>(partials.out) + at,
                                         factor * power_of_two(-exponent));
  }

  const LoopArguments<Source>& args_;
  const Queries& q_;
  Memory& memory_;
  const Place place_;
  const bool has_rope_ = kBlockScaled || uniform(q_.rope.data);
  const Format format_ = uniform(args_.format);
  const float cap_ = uniform(args_.results.options.cap * kLog2E);
  QueryPieces<Element, kOwnProducts + kRopeProducts, Storage::kEncoded> queries_;
  Attention<Element, kSliceChannels> rows_;
  float factor_;  // from this wave's sums to scores in base 2
  int visible_;   // how many tokens this lane's row sees, counting from the lane's first
  bool idle_;     // all the wave's rows are padding
  uint32_t end_;
  int entry_;
  int unit_ = kBlockScaled ? unit_exponent(-127) : 0;  // the exponent of the tile's unit
};

template <class Storage, int kRows, class Source>
__global__ void __launch_bounds__(kBlockThreads) __attribute__((amdgpu_waves_per_eu(1, 1)))
attention_kernel(const LoopArguments<Source> args) {
  using Loop = LatentLoop<Storage, kRows, Source>;
  __shared__ typename Loop::Memory memory;
  memory.arguments.template fill<kBlockThreads>();
  const Place place = args.results.grid.place(blockIdx.x);
  const auto tiles = [&](int request) { return tiles_of(args.source.length(request)); };
  const Share share =
      uniform(args.listing.pieces ? args.listed_share(place.part)
                                  : memory.finder.find(args.sharing, place.part, tiles));
  if (args.listing.pieces) __syncthreads();  // for the parked arguments: the finder has its own
  if (threadIdx.x == 0 && args.results.partials.records) record_split(args, share);

  for (int index = 0; index < share.segments(); ++index) {
    const int request = share.begin.request + index;
    ListedPiece piece{request, index ? 0 : share.begin.tile,
                      request == share.end.request ? share.end.tile : 0, Partials::kWhole};
    if (piece.first_tile || piece.end_tile) {
      piece.slot = Partials::slot(blockIdx.x, piece.first_tile == 0);
    }
    if (args.listing.pieces) piece = uniform(args.piece_at(request, place));
    Loop(memory, place).run(piece.request, piece.first_tile, piece.end_tile, piece.slot);
  }
}

template <class Storage, int kRows, class Source>
void launch_loop(const LoopArguments<Source>& args, Stream stream) {
  launch_listed(args, stream, [&] {
    launch<attention_kernel<Storage, kRows, Source>>(
        {.grid = dim3(args.blocks()), .threads = kBlockThreads}, args, stream);
  });
  if (args.results.partials.records) launch_combine(args.results, args.sharing, stream);
}

template <class Storage, class Source>
void launch_attention(const LoopArguments<Source>& args, Stream stream) {
  switch (args.results.grid.rows_per_block) {
    case 16:
      return launch_loop<Storage, 16>(args, stream);
    case 32:
      return launch_loop<Storage, 32>(args, stream);
    case 64:
      return launch_loop<Storage, 64>(args, stream);
  }
  throw std::logic_error("no main loop takes this many rows");
}

template <class Source>
void launch_plain(const LoopArguments<Source>& args, Stream stream) {
  if (args.results.q.dtype == Dtype::kFloat16) {
    return launch_attention<Plain<Float16, 9>>(args, stream);
  }
  launch_attention<Plain<Bfloat16, 9>>(args, stream);
}

}  // namespace fmla
