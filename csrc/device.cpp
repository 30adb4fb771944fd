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
namespace avx512_bf16 { extern const Kernels kKernels, kPairedKernels; }
namespace avx512 { extern const Kernels kKernels, kPairedKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

namespace {

// Where two have one name, the first is the better.
std::vector<std::pair<std::string, const Kernels*>> available([[maybe_unused]] bool paired) {
  std::vector<std::pair<std::string, const Kernels*>> found;
  const auto offer = [&](const char* name, const Kernels& kernels, bool runs) {
    if (runs && (found.empty() || found.back().first != name)) found.emplace_back(name, &kernels);
  };
#if defined(__x86_64__)
  unsigned features = 0, unused;  // AVX-VNNI and BF16, which older compilers cannot name
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  [[maybe_unused]] const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  [[maybe_unused]] const bool has_avx512 =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
#ifdef CHAIRLIFT_HAS_AVX512_BF16
  offer("avx512", paired ? avx512_bf16::kPairedKernels : avx512_bf16::kKernels,
        has_avx512 && features >> 5 & 1);
#endif
#ifdef CHAIRLIFT_HAS_AVX512
  offer("avx512", paired ? avx512::kPairedKernels : avx512::kKernels, has_avx512);
#endif
#ifdef CHAIRLIFT_HAS_AVX_VNNI
  offer("avx-vnni", avx_vnni::kKernels, has_avx2 && features >> 4 & 1);
#endif
#ifdef CHAIRLIFT_HAS_AVX2
  offer("avx2", avx2::kKernels, has_avx2);
#endif
#if defined(CHAIRLIFT_HAS_NEON) && defined(__linux__)
  offer("neon", neon::kKernels, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#elif defined(CHAIRLIFT_HAS_NEON) && defined(__APPLE__)
  offer("neon", neon::kKernels, true);
#endif
  offer("portable", portable::kKernels, true);
  return found;
}

const Kernels& kernels_for(const std::string& isa, bool paired) {
  for (const auto& [name, kernels] : available(paired))
    if (name == isa) return *kernels;
  throw std::invalid_argument("this processor cannot run the " + isa + " kernels");
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const auto& entry : available(false)) names.push_back(entry.first);
  return names;
}

// On Intel's cores, the additions would take the multipliers' two ports.
bool gains_from_pairs() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

Device::Device(const std::string& isa, int threads, bool paired)
    : Device(kernels_for(isa, paired), threads) {}

}  // namespace chairlift
