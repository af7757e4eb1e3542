#include <cstdlib>
#include <string_view>

#include "align/matrix.h"
#include "align/risk/risk.h"
#include "align/vectors.h"
#include "parallel/steps_cpu.h"

namespace torchext {

bool align::use_wide_vectors() {
#ifdef __x86_64__
  const char* portable = std::getenv("TORCHEXT_PORTABLE");
  return __builtin_cpu_supports("avx2") && (portable == nullptr || std::string_view(portable) != "1");
#else
  return false;
#endif
}

template void for_each(const align::RiskStep&, int64_t, Queue);
template void for_each(const align::Upload&, int64_t, Queue);
template void for_each(const align::Encode<uint8_t>&, int64_t, Queue);
template void for_each(const align::Encode<int32_t>&, int64_t, Queue);

}  // namespace torchext
