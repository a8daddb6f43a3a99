// Dense MLA decode.
#include "common/loop/kernel.cuh"
#include "mla/paged_tokens.cuh"

namespace fmla {
namespace {

template <int kChunks>
void launch_width(const MlaDecodeParams& p, Stream stream) {
  const RowGrid grid(p.q.queries * p.q.group, p.q.group, p.q.cache_heads);
  const int blocks = p.sharing.parts * grid.blocks_per_part.value;
  LoopArguments<PagedTokens> args{
      PagedTokens(p, kChunks),
      {p.q, grid, Partials::within(p.scratch, blocks, grid.rows_per_block)},
      p.sharing};
  args.tune = g_tune;
  args.cluster = args.source.boxes && grid.blocks_per_head.value % 2 == 0 && !(g_tune & 2) ? 2 : 1;
  // Tokens that are read once should not push the partial results out of L2.
  if ((grid.blocks_per_head.value == args.cluster) != bool(g_tune & 8)) args.source.policy = L2Policy::kEvictFirst;

  if (p.q.dtype == Dtype::kBfloat16) {
    launch_attention<Bfloat16, kChunks>(args, stream);
  } else {
    launch_attention<Float16, kChunks>(args, stream);
  }
}

}  // namespace

void launch_mla_decode(const MlaDecodeParams& params, Stream stream) {
  if (params.q.rope.data) {
    launch_width<kValueChunks + 1>(params, stream);
  } else {
    launch_width<kValueChunks>(params, stream);
  }
}

}  // namespace fmla
