// The Python face of the native backend. Structs arrive as tuples of their fields, in order:
// that costs a fraction of what setting attributes on bound classes does. None is all zeros.
#include <pybind11/pybind11.h>

#include <type_traits>

#include "params.h"

namespace py = pybind11;

namespace fmla {
namespace {

template <class T>
void read(py::handle source, T& value)
  requires std::is_scalar_v<T>
{
  if constexpr (std::is_pointer_v<T>) {
    value = reinterpret_cast<T>(source.cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(source.cast<int>());
  } else {
    value = source.cast<T>();
  }
}

template <class... Fields>
void read_fields(py::handle source, Fields&... fields);

template <class T>
void read(py::handle source, RowTensor<T>& t) {
  read_fields(source, t.data, t.batch_stride, t.query_stride, t.head_stride);
}

template <class T>
void read(py::handle source, Vector<T>& v) {
  read_fields(source, v.data, v.stride);
}

void read(py::handle source, ScoreOptions& o) {
  read_fields(source, o.q_scale, o.k_scale, o.cap, o.sink, o.max_logits);
}

void read(py::handle source, Ragged& r) {
  read_fields(source, r.query_starts, r.page_starts, r.total_queries);
}

void read(py::handle source, Stream& s) { read_fields(source, s.device, s.handle); }

void read(py::handle source, Timeline& t) { read_fields(source, t.marks, t.capacity); }

void read(py::handle source, Cutting& c) {
  read_fields(source, c.shortest, c.longest, c.wanted, c.most);
}

void read(py::handle source, Sharing& s) {
  read_fields(source, s.requests, s.parts, s.request_cost, s.split, s.plan, s.cutting);
}

void read(py::handle source, Queries& q) {
  read_fields(source, q.dtype, q.out_dtype, q.queries, q.cache_heads, q.group, q.scale, q.nope,
              q.rope, q.out, q.lse);
}

void read(py::handle source, PagedCache& c) {
  read_fields(source, c.data, c.pages, c.page_size, c.page_stride_bytes, c.token_stride_bytes,
              c.head_stride_bytes);
}

void read(py::handle source, BlockTable& t) {
  read_fields(source, t.data, t.columns, t.row_stride, t.column_stride);
}

void read(py::handle source, ScheduleParams& p) {
  read_fields(source, p.lengths, p.requests, p.parts, p.request_cost, p.plan, p.num_splits);
}

void read(py::handle source, MlaDecodeParams& p) {
  read_fields(source, p.q, p.options, p.format, p.cache, p.table, p.lengths, p.ragged, p.causal,
              p.timeline, p.block_rows, p.sharing, p.scratch);
}

void read(py::handle source, Selection& s) {
  read_fields(source, s.cache, s.indices, s.topk, s.lengths);
}

void read(py::handle source, SparseParams& p) {
  read_fields(source, p.q, p.options, p.format, p.main, p.extra, p.timeline, p.block_rows, p.kernel,
              p.dealt, p.sharing, p.scratch);
}

void read(py::handle source, Scales& s) {
  read_fields(source, s.data, s.page_stride, s.token_stride, s.head_stride);
}

void read(py::handle source, Pages& p) {
  read_fields(source, p.data, p.channels, p.along_tokens, p.page_stride_bytes, p.head_stride_bytes,
              p.token_stride_bytes, p.channel_stride_bytes, p.scales);
}

void read(py::handle source, PageTable& t) {
  read_fields(source, t.ids, t.starts, t.lengths, t.pages, t.page_size);
}

void read(py::handle source, Positions& p) { read_fields(source, p.left, p.right, p.slopes); }

void read(py::handle source, Memo& m) { read_fields(source, m.data, m.filled); }

void read(py::handle source, PagedAttentionParams& p) {
  read_fields(source, p.q, p.options, p.positions, p.format, p.keys, p.values, p.table, p.ragged,
              p.requests, p.base_2, p.cutting, p.longest, p.processors, p.timeline, p.scratch,
              p.memo);
}

template <class... Fields>
void read_fields(py::handle source, Fields&... fields) {
  if (source.is_none()) {
    ((fields = {}), ...);
    return;
  }
  if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != sizeof...(fields)) {
    throw py::type_error("the native extension does not match the package: build it again");
  }
  int index = 0;
  (read(PyTuple_GET_ITEM(source.ptr(), index++), fields), ...);
}

template <class Struct>
Struct struct_of(py::handle fields) {
  Struct value;
  read(fields, value);
  return value;
}

template <class Params, void (*kLaunch)(const Params&, Stream)>
void launcher(py::handle params_fields, py::handle stream_fields) {
  const auto params = struct_of<Params>(params_fields);
  const auto stream = struct_of<Stream>(stream_fields);
  py::gil_scoped_release unlocked;  // a launch blocks while the GPU's queue is full
  kLaunch(params, stream);
}

// Returns a function that runs this call on other tensors of the same shapes and strides.
py::cpp_function prepare_mla_decode(py::handle params_fields) {
  const auto prepared = struct_of<MlaDecodeParams>(params_fields);
  return [prepared](py::handle inputs, py::handle outputs, py::handle stream_fields) {
    MlaDecodeParams p = prepared;
    Stream stream;
    read_fields(inputs, p.q.nope.data, p.q.rope.data, p.cache.data, p.table.data, p.lengths,
                p.sharing.plan);
    read_fields(outputs, p.q.out.data, p.q.lse.data, p.scratch);
    read(stream_fields, stream);
    if (!prepared.q.rope.data) {
      p.q.rope.data = nullptr;
    } else if (!p.q.rope.data) {  // a query in one part
      const int channel_bytes = p.q.dtype >= Dtype::kE4m3 ? 1 : 2;
      p.q.rope.data = static_cast<const std::byte*>(p.q.nope.data) + kValueWidth * channel_bytes;
    }
    py::gil_scoped_release unlocked;
    launch_mla_decode(p, stream);
  };
}

}  // namespace
}  // namespace fmla

PYBIND11_MODULE(_native, module) {
  using namespace fmla;
  module.attr("ARCH") = FLASH_MLA_ROCM_ARCH;
  module.def("block_rows", block_rows);
  module.def("folded_tiles", folded_tiles);
  module.def("piece_scratch_bytes", piece_scratch_bytes);
  module.def("scratch_bytes", scratch_bytes);
  module.def("cutting_scratch_bytes", [](int rows, int cache_heads, py::handle sharing_fields) {
    return cutting_scratch_bytes(rows, cache_heads, struct_of<Sharing>(sharing_fields));
  });
  module.def("schedule", launcher<ScheduleParams, launch_schedule>);
  module.def("mla_decode", launcher<MlaDecodeParams, launch_mla_decode>);
  module.def("prepare_mla_decode", prepare_mla_decode);
  module.def("sparse", launcher<SparseParams, launch_sparse>);
  module.def("paged", launcher<PagedAttentionParams, launch_paged>);
  module.def("paged_scratch_bytes", [](py::handle fields) {
    return paged_scratch_bytes(struct_of<PagedAttentionParams>(fields));
  });
  module.def("paged_tiling", [](py::handle fields) {
    return py::bytes(paged_tiling(struct_of<PagedAttentionParams>(fields)));
  });
  module.def("capture_id", [](py::handle fields) { return capture_id(struct_of<Stream>(fields)); });
  module.attr("MEMO_BYTES") = Memo::kBytes;
}
