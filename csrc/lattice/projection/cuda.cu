// Launches the three products.
#include "core/fork.cuh"
#include "lattice/projection/by_pdf.cuh"
#include "lattice/projection/by_row.cuh"

namespace torchext::lattice {
namespace {

using namespace projection;

template <class T>
void sum_by_row(const Layer& layer, const Entries& entries, const Wide<T>* grad, const Reals& result,
                Queue queue) {
  if (!result.given) return;
  const int64_t slices = divide_up(packets_of<T>(layer), kRowPackets * kWarpSize);
  const int64_t tasks = all_blocks(divide_up(layer.rows(), kWarps) * slices);
  const int64_t resident = int64_t{kRowBlocks} * current_device().multiprocessors;
  launch(by_row_kernel<T>, {smaller(resident, tasks), kThreads}, queue, layer, entries, grad,
         Result<T>{static_cast<T*>(result.data), layer.width()}, static_cast<uint32_t>(tasks));
}

template <class T>
void find_gradients(Workspace& work, const Layer& given, const Entries& entries, const Wide<T>* grad,
                    const Layer& gradients) {
  const Layer layer = in_packets<T>(work, given, gradients.weight.given, gradients.hidden.given);
  if (!gradients.weight.given && !gradients.bias.given)
    return sum_by_row<T>(layer, entries, grad, gradients.hidden, work.queue());

  const int64_t windows = divide_up(entries.pdfs.size, kWindow);
  const auto terms = work.scratch<Term<Wide<T>>>(windows * kWindow);
  const Array<uint4> zeros = work.scratch<uint4>(packets_of<T>(layer));
  const Array<int32_t> ends = work.scratch<int32_t>(layer.pdfs());
  const Array<int32_t> members = work.scratch<int32_t>(entries.pdfs.size);
  const Grouping groups{{ends, members.size}, members};
  const auto weight_slices =
      static_cast<int>(gradients.weight.given ? divide_up(packets_of<T>(layer), kLanes) : 0);
  const int slices = weight_slices + (gradients.bias.given ? 1 : 0);
  const int64_t parts = windows * slices * kLanes;
  auto* heads = work.allocate<Unpacked<T>>(2 * parts);
  const PdfSums<T> sums{packets_of<T>(layer),
                        terms.data,
                        static_cast<uint32_t>(windows),
                        weight_slices,
                        slices,
                        heads,
                        heads + parts,
                        {static_cast<T*>(gradients.weight.data), layer.width()},
                        {static_cast<T*>(gradients.bias.data), 1}};
  // Sorting is many small kernels, which leave the GPU nearly idle.
  Fork side(work);
  sum_by_row<T>(layer, entries, grad, gradients.hidden, work.queue());
  group_by(side, indices_of(entries.pdfs), ends, members);
  list_terms<T>(layer, entries, groups, grad, zeros, terms, side.queue());
  launch(by_pdf_kernel<T>, {all_blocks(windows * slices), kThreads}, side.queue(), sums);
  finish_pdfs(sums, groups.lists, side.queue());
}

}  // namespace

void project(Workspace& work, const Layer& layer, const Entries& entries, void* scores) {
  dispatch_floating(layer.hidden.dtype, [&]<class T>() {
    launch(scores_kernel<T>, {divide_up(entries.rows.size, kThreads), kThreads}, work.queue(),
           in_packets<T>(work, layer, true, true), entries, static_cast<Wide<T>*>(scores));
  });
}

void project_backward(Workspace& work, const Layer& layer, const Entries& entries, const void* grad,
                      const Layer& gradients) {
  dispatch_floating(layer.hidden.dtype, [&]<class T>() {
    find_gradients<T>(work, layer, entries, static_cast<const Wide<T>*>(grad), gradients);
  });
}

}  // namespace torchext::lattice
