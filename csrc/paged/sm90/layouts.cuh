// How the keys or the values of a tile lie in shared memory, and how they get there. Each layout
// follows its cache's, so that the copy engine moves long lines. Lanes copy what the engine cannot.
//
// A row of a tile is one token of one head. One lane calls `copy_boxes`, for a box of one page;
// a warp calls `copy_runs`, for 32 rows, with the slot of one in each lane.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/sm90/planes.cuh"
#include "paged/batch.cuh"

namespace fmla::paged {

constexpr int kRunBytes = 16, kLineBytes = 128, kLineRuns = kLineBytes / kRunBytes;
constexpr int kStepTokens = 16;  // what one product sums over

struct Source {
  Pages pages;
  bool boxes = false;    // whether the copy engine can take a box of rows at a time
  bool unpaged = false;  // pages of one token, in order: the map has them as its lines
  int line_bits = 7;     // of the bytes in a line of Columns

  // Whether boxes come through a tensor map. Shorter lines are copied with none, and not swizzled.
  constexpr bool has_long_lines() const { return line_bits >= 6; }
};

inline bool is_unpaged(const PagedAttentionParams& p) {
  return !p.table.ids.data && p.table.page_size == 1;
}

// Only Rows has boxes of other than a step. Larger ones read more beyond a request's end, but the
// copier has fewer to ask for, and over narrow tokens a prefill's softmax needs every instruction.
inline int box_rows(const PagedAttentionParams& p, int tile_rows) {
  if (p.values.along_tokens) return kStepTokens;
  const int most = p.q.queries * p.q.group > tile_rows ? tile_rows / kGroupWarps : kStepTokens;
  return is_unpaged(p) ? most : std::max(std::gcd(p.table.page_size, most), kStepTokens / 2);
}

// What a copy by the engine needs besides its addresses.
struct Engine {
  const CUtensorMap& map;
  const Barrier& landed;
  L2Policy policy;
};

inline Planes planes_of(const Pages& pages, const PagedAttentionParams& p, int64_t line_bytes,
                        Axis lines) {
  return {pages.data,
          line_bytes,
          lines,
          {p.q.cache_heads, pages.head_stride_bytes},
          {p.table.pages, pages.page_stride_bytes}};
}

template <class Layout>
FMLA_DEVICE void prefetch_row(const std::byte* row) {
#pragma unroll
  for (int byte = 0; byte < Layout::kRowBytes; byte += kLineBytes) prefetch_line(row + byte);
}

// For runs along channels. Lanes take up to 128 bytes of a row; an absent row becomes zeros.
template <class Layout>
FMLA_DEVICE void copy_rows(const std::byte* own, int64_t run_stride, uint32_t tile, int first_row,
                           uint32_t present) {
  constexpr int kLanes = std::min(Layout::kRuns, kLineRuns), kRows = kWarpSize / kLanes;
  constexpr int kTogether = 4;  // a lone warp would wait for each exchange of addresses
  const uint32_t lane = fresh_lane_id() % kWarpSize, run = lane % kLanes;
#pragma unroll 1
  for (int batch = 0; batch < kWarpSize; batch += kTogether * kRows) {
    const uint32_t first = batch + lane / kLanes;
    const std::byte* sources[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      sources[i] = pointer_from_lane(own, first + i * kRows) + run * run_stride;
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const uint32_t target = tile + Layout::offset(first_row + first + i * kRows, run);
#pragma unroll
      for (int on = 0; on < Layout::kRuns; on += kLineRuns) {
        if (on + kLanes > Layout::kRuns && on + run >= Layout::kRuns) continue;
        copy_async(Layout::runs_on(target, on), sources[i], present >> first >> i * kRows & 1);
        sources[i] += kLineRuns * run_stride;
      }
    }
  }
}

// [128 bytes of channels][row][those bytes], swizzled. Warpgroup products can read it. A row of 192
// bytes leaves half a line unused, but two rows of 64 share one.
template <int kRows, int kChannels, int kNumberBytes>
struct Rows {
  static constexpr bool kAlongTokens = false, kMayBeStrided = kChannels == 128;  // launch_layouts
  static constexpr int kRowBytes = kChannels * kNumberBytes, kRuns = kRowBytes / kRunBytes;
  static constexpr int kPitch = std::min(kRowBytes, kLineBytes);  // from one row to the next
  static constexpr int kChunks = (kRowBytes - 1) / kPitch + 1;
  static constexpr int kChunkBytes = kRows * kPitch, kStepBytes = kStepTokens * kPitch;
  static constexpr int kBytes = kChunks * kChunkBytes;

  // The bits that flip in the numbers of a row's runs. The row is one of the first 8.
  static constexpr uint32_t swizzle(uint32_t row) { return row / (kLineBytes / kPitch); }

  // For a run of the first chunk.
  static FMLA_DEVICE uint32_t offset(uint32_t row, uint32_t run) {
    return row * kPitch + (run ^ swizzle(row % 8)) * kRunBytes;
  }

  // The address so many runs on. The two numbers of runs have no bit in common.
  static FMLA_DEVICE uint32_t runs_on(uint32_t address, int runs) {
    return (address ^ runs % kLineRuns * kRunBytes) + runs / kLineRuns * kChunkBytes;
  }

  static Source describe(CUtensorMap& map, const Pages& pages, const PagedAttentionParams& p) {
    Source source{.pages = pages, .unpaged = is_unpaged(p)};
    Planes planes = planes_of(pages, p, kRowBytes, {p.table.page_size, pages.token_stride_bytes});
    if (source.unpaged) std::swap(planes.lines, planes.pages);
    const int rows = box_rows(p, kRows);
    source.boxes = pages.channel_stride_bytes == kRunBytes &&
                   (source.unpaged || p.table.page_size % rows == 0) &&
                   encode_planes(map, planes, {kPitch, rows, true});
    return source;
  }

  static FMLA_DEVICE void copy_boxes(const Source& source, uint32_t tile, int row, Slot slot,
                                     const Engine& engine) {
    const int line = source.unpaged ? slot.page : slot.place, page = source.unpaged ? 0 : slot.page;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      copy_box(tile + chunk * kChunkBytes + row * kPitch, engine.map,
               PlaneOrigin{chunk * kLineBytes, line, slot.head, page}, engine.landed,
               engine.policy);
    }
  }

  static FMLA_DEVICE void copy_runs(const Source& source, uint32_t tile, int first_row, Slot slot,
                                    uint32_t present) {
    const int64_t run_stride = kMayBeStrided ? source.pages.channel_stride_bytes : kRunBytes;
    copy_rows<Rows>(slot.in(source.pages), run_stride, tile, first_row, present);
  }
};

// [16 rows][run][row][16 bytes], for x-packed keys.
template <int kRows, int kChannels, int kNumberBytes>
struct Packed {
  static constexpr int kRuns = kChannels * kNumberBytes / kRunBytes;
  static constexpr int kLine = kStepTokens * kRunBytes, kStepBytes = kRuns * kLine;
  static constexpr int kBytes = kRows * kRuns * kRunBytes;

  static FMLA_DEVICE uint32_t offset(uint32_t row, uint32_t run) {
    return row / kStepTokens * kStepBytes + run * kLine + row % kStepTokens * kRunBytes;
  }

  static FMLA_DEVICE uint32_t runs_on(uint32_t address, int runs) { return address + runs * kLine; }

  static Source describe(CUtensorMap& map, const Pages& pages, const PagedAttentionParams& p) {
    const Planes planes = planes_of(pages, p, int64_t{p.table.page_size} * kRunBytes,
                                    {kRuns, pages.channel_stride_bytes});
    return {.pages = pages,
            .boxes = pages.token_stride_bytes == kRunBytes &&
                     p.table.page_size % kStepTokens == 0 &&
                     encode_planes(map, planes, {kLine, kRuns, false})};
  }

  static FMLA_DEVICE void copy_boxes(const Source&, uint32_t tile, int row, Slot slot,
                                     const Engine& engine) {
    copy_box(tile + offset(row, 0), engine.map,
             PlaneOrigin{slot.place * kRunBytes, 0, slot.head, slot.page}, engine.landed,
             engine.policy);
  }

  static FMLA_DEVICE void copy_runs(const Source& source, uint32_t tile, int first_row, Slot slot,
                                    uint32_t present) {
    const Pages& pages = source.pages;
    copy_rows<Packed>(slot.in(pages), pages.channel_stride_bytes, tile, first_row, present);
  }
};

// [line of tokens][channel][those tokens], for transposed and shuffled values. A line is as long as
// the cache allows, from 16 to 128 bytes. Short ones come in one plain copy for all the channels,
// and long ones in a swizzled box.
template <int kRows, int kChannels, int kNumberBytes>
struct Columns {
  static constexpr bool kAlongTokens = true;
  static constexpr int kRunTokens = kRunBytes / kNumberBytes, kBytes = kChannels * kLineBytes;
  static_assert(kRows * kNumberBytes == kLineBytes);

  static FMLA_DEVICE uint32_t offset(const Source& source, uint32_t channel, uint32_t run) {
    const uint32_t in_line = (1 << source.line_bits) - 1, byte = run * kRunBytes;
    const uint32_t plain =
        (byte & ~in_line) * kChannels + (channel << source.line_bits) + (byte & in_line);
    return source.has_long_lines() ? plain ^ (plain / kLineBytes * kRunBytes & in_line) : plain;
  }

  static Source describe(CUtensorMap& map, const Pages& pages, const PagedAttentionParams& p) {
    const int64_t page_bytes = int64_t{p.table.page_size} * kNumberBytes;
    const int line =
        pages.token_stride_bytes == kRunBytes ? std::gcd(page_bytes, kLineBytes) : kRunBytes;
    Source source{.pages = pages, .line_bits = std::countr_zero(static_cast<uint32_t>(line))};
    const Planes planes = planes_of(pages, p, page_bytes, {kChannels, pages.channel_stride_bytes});
    source.boxes = p.table.page_size % kStepTokens == 0 &&
                   (source.has_long_lines() ? encode_planes(map, planes, {line, kChannels, true})
                                            : pages.channel_stride_bytes == line);
    return source;
  }

  static FMLA_DEVICE void copy_boxes(const Source& source, uint32_t tile, int row, Slot slot,
                                     const Engine& engine) {
    const int byte = row * kNumberBytes, line = 1 << source.line_bits;
    if (byte & (line - 1)) return;
    const uint32_t target = tile + byte * kChannels;
    if (source.has_long_lines()) {
      return copy_box(target, engine.map,
                      PlaneOrigin{slot.place * kNumberBytes, 0, slot.head, slot.page},
                      engine.landed, engine.policy);
    }
    slot.place = static_cast<uint32_t>(slot.place) / kRunTokens;
    const std::byte* const first = slot.in(source.pages);
    copy_bulk(target, first, kChannels * line, engine.landed, engine.policy);
    if (line < kStepTokens * kNumberBytes) {
      copy_bulk(target + kChannels * kRunBytes, first + source.pages.token_stride_bytes,
                kChannels * kRunBytes, engine.landed, engine.policy);
    }
  }

  // The lanes of a run's tokens share its channels. Its present tokens are consecutive.
  static FMLA_DEVICE void copy_runs(const Source& source, uint32_t tile, int first_row, Slot slot,
                                    uint32_t present) {
    const int first_channel = lane_id() % kRunTokens, run_lane = lane_id() - first_channel;
    const uint32_t in_run = present >> run_lane & ((1 << kRunTokens) - 1);
    const int skipped = in_run ? first_lane(in_run) : 0, end = 32 - __clz(in_run);
    const int run = (first_row + run_lane) / kRunTokens;
    slot.page = from_lane(slot.page, run_lane + skipped), slot.place /= kRunTokens;
    const std::byte* const channels = slot.in(source.pages);
#pragma unroll 2
    for (int on = 0; on < kChannels; on += kRunTokens) {
      const int channel = first_channel + on;
      copy_async_first(tile + offset(source, channel, run),
                       channels + channel * source.pages.channel_stride_bytes, end * kNumberBytes);
    }
    if (!any_lane(skipped)) return;

    // A window begins within this run, and what lies before it may be NaN.
    commit_copies();
    wait_copies<0>();
    const auto kept = [&](int word) {
      const int bytes = min(max(skipped * kNumberBytes - 4 * word, 0), 4);
      return static_cast<uint32_t>(uint64_t{0xffffffff} << 8 * bytes);
    };
#pragma unroll 1
    for (int on = 0; on < kChannels; on += kRunTokens) {
      const int channel = first_channel + on;
      const uint32_t at = tile + offset(source, channel, run);
      const uint4 v = load_shared(at);
      store_shared(at, uint4{v.x & kept(0), v.y & kept(1), v.z & kept(2), v.w & kept(3)});
    }
    fence_for_async_units();
  }
};

}  // namespace fmla::paged
