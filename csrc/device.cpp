#include "device.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace chairlift {

// clang-format off
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

namespace {

std::vector<std::pair<std::string, const Kernels*>> available() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    found.emplace_back("avx512", __builtin_cpu_supports("avx512bf16") ? &avx512_bf16::kKernels
                                                                      : &avx512::kKernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef CHAIRLIFT_HAS_AVX_VNNI
    unsigned features, unused;
    if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & bit_AVXVNNI)
      found.emplace_back("avx-vnni", &avx_vnni::kKernels);
#endif
    found.emplace_back("avx2", &avx2::kKernels);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.emplace_back("neon", &neon::kKernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.emplace_back("neon", &neon::kKernels);
#endif
  found.emplace_back("portable", &portable::kKernels);
  return found;
}

const Kernels& kernels_for(const std::string& isa) {
  for (const auto& [name, kernels] : available())
    if (name == isa) return *kernels;
  throw std::invalid_argument("this processor cannot run the " + isa + " kernels");
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const auto& entry : available()) names.push_back(entry.first);
  return names;
}

Device::Device(const std::string& isa, int threads) : Device(kernels_for(isa), threads) {}

}  // namespace chairlift
