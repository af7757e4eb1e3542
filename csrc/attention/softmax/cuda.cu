#include "attention/softmax/softmax.h"
#include "parallel/rows.cuh"

namespace torchext {

template void for_each_row(const attention::Softmax<false>&, Queue);
template void for_each_row(const attention::Softmax<true>&, Queue);
template void for_each_row(const attention::SoftmaxGradient<false>&, Queue);
template void for_each_row(const attention::SoftmaxGradient<true>&, Queue);

}  // namespace torchext
