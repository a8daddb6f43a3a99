// A thread's share of a latent token on its way from the cache to LDS.
#pragma once

#include "common/cdna_loop/steps.cuh"
#include "common/formats.cuh"
#include "common/source.cuh"

namespace fmla {

// Storage is the widest of its kind: whether a plain or 8-bit key has RoPE is known at run time.
template <class Storage>
class Flight {
 public:
  // `spare` has as many bytes as a token, not counting RoPE that is optional.
  FMLA_DEVICE void request(const Token& token, const std::byte* spare, bool has_rope) {
    mark_ = mark_of(token.present, token.impossible);
    const std::byte* const base = token.present ? token.address : spare;
#pragma unroll
    for (int i = 0; i < kWholeLines; ++i) {
      lines_[i] = load_global<uint4>(base + piece_id() * sizeof(uint4) + i * kLineBytes);
    }
    const std::byte* const rest = token.address + kWholeLines * kLineBytes;
    const std::byte* const tail = token.present && has_rope ? rest : spare;
    if constexpr (!Storage::kEncoded) {
      tail_ = load_global<uint4>(tail + piece_id() * sizeof(uint4));
    } else if constexpr (Storage::kCodeChunks % 2) {
      tail_ = load_global<uint4>((Storage::kBlockScaled ? base + kWholeLines * kLineBytes : tail) +
                                 piece_id() / 2 * sizeof(uint4));
    }
    if constexpr (kBlockScaled) {
      rope_ = load_global<uint4>(base + Storage::kRopeAt + piece_id() * sizeof(uint4));
      if constexpr (Storage::kScalesApart) {
        const int64_t beyond = Storage::scales_beyond(token.offset, token.page_size);
        const uint2 scales = load_global<uint2>(base + (token.present ? beyond : 0));
        scales_ = {scales.x, scales.y};
      } else {
        scales_ = load_global<uint4>(base + Storage::kScalesAt);
      }
    }
  }

  FMLA_DEVICE Mark mark() const { return mark_; }

  // Every finite number of a block-scaled token, as far as this thread has it, is below 2 to this.
  FMLA_DEVICE int exponent() const {
    float scales[Storage::kScales];
    Storage::unpack_scales(kept(scales_), scales);
    return max(exponent_of_codes(scales), exponent_above_pair(largest_pair(0, kept(rope_))));
  }

  // Block-scaled numbers are written as multiples of 2^unit.
  FMLA_DEVICE void land(uint4* row, Format format, int unit) const {
    if constexpr (Storage::kEncoded) {
      with_code<kBlockScaled>(format, [&]<class Code>(Code) { expand<Code>(row, unit); });
    } else {
#pragma unroll
      for (int i = 0; i <= kWholeLines; ++i) {
        store_shared(row[i * kTokenLanes + piece_id()], kept(i < kWholeLines ? lines_[i] : tail_));
      }
    }
  }

  static constexpr bool kBlockScaled = requires { Storage::kScalesAt; };

 private:
  static constexpr int kWholeLines = [] {
    if constexpr (Storage::kEncoded) return Storage::kCodeChunks / 2;
    return kValueWidth / 64;
  }();

  FMLA_DEVICE uint4 kept(uint4 v) const { return kept_if(mark_ == kPresent, v); }

  template <class Code>
  FMLA_DEVICE void expand(uint4* row, int unit) const {
    float scales[Storage::kCodeChunks] = {};
    const auto factor_of = [&](int chunk) {
      return scales[chunk / Storage::kScaleChunks] * power_of_two(-unit);
    };
    if constexpr (kBlockScaled) {
      Storage::unpack_scales(kept(scales_), scales);
      store_shared(row[Storage::kCodeChunks * kTokenLanes + piece_id()],
                   to_float16(kept(rope_), power_of_two(-unit)));
    }
#pragma unroll
    for (int i = 0; i < kWholeLines; ++i) {
      const float first = factor_of(2 * i), second = factor_of(2 * i + 1);
      const float factor = piece_id() < 4 ? first : second;
      store_codes(row + 2 * (i * kTokenLanes + piece_id()), kept(lines_[i]),
                  [&](uint2 codes) { return scaled(widen_8<Code>(codes), factor); });
    }
    if constexpr (Storage::kCodeChunks % 2) {  // two lanes have loaded the same 16 codes
      const uint4 v = widen_8<Code>(half_of(kept(tail_), piece_id() % 2));
      store_shared(row[2 * kWholeLines * kTokenLanes + piece_id()],
                   scaled(v, factor_of(2 * kWholeLines)));
    }
  }

  // The product is rounded once. A rounded factor would move all 128 channels of a score alike.
  static FMLA_DEVICE uint4 scaled(uint4 v, float factor) {
    using Piece = Packed<_Float16, kPieceChannels>;
    if (!kBlockScaled) return v;
    const Piece x = bits_as<Piece>(v);
    const _Float16 large = factor, small = factor - large;
    if (Storage::kScalesArePowersOfTwo) return bits_as<uint4>(x * large);
    return bits_as<uint4>(__builtin_elementwise_fma(x, Piece(large), x * small));
  }

  uint4 lines_[kWholeLines], tail_;
  uint4 rope_, scales_;  // of a block-scaled token
  Mark mark_;
};

}  // namespace fmla
