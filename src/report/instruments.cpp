#include "report/instruments.h"

#include <array>

#include "base/util.h"
#include "runtime/cpu_replay.h"

namespace flyback::report {
namespace {

using runtime::CpuKernel;
using runtime::Dispatch;

/// More than any cache holds.
constexpr int64_t kProbedBytes = 512 << 20;
constexpr int64_t kBytesPerBlock = 16 << 10;
constexpr int kReadingThreads = 256;
/// Keeps a GPU busy until the host has queued a timing's events and kernels.
constexpr uint64_t kHeadStartCycles = 300'000;
constexpr uint64_t kClockCycles = 4'000'000;

/// As PTX, so that timing a file needs no more than running it does.
constexpr std::string_view kGpuProbes = R"(
.version 7.0
.target sm_80
.address_size 64

.visible .entry flyback_probe_spin(.param .u64 cycles) {
  .reg .u64 %now, %end;
  .reg .pred %early;
  ld.param.u64 %end, [cycles];
  mov.u64 %now, %clock64;
  add.u64 %end, %end, %now;
again:
  mov.u64 %now, %clock64;
  setp.lt.u64 %early, %now, %end;
  @%early bra again;
  ret;
}

.visible .entry flyback_probe_read(.param .u64 memory) {
  .reg .u64 %at, %word<8>;
  .reg .u32 %block, %thread;
  .reg .pred %never;
  ld.param.u64 %at, [memory];
  cvta.to.global.u64 %at, %at;
  mov.u32 %block, %ctaid.x;
  mov.u32 %thread, %tid.x;
  mad.wide.u32 %at, %block, 16384, %at;
  mad.wide.u32 %at, %thread, 16, %at;
  ld.global.v2.u64 {%word0, %word1}, [%at];
  ld.global.v2.u64 {%word2, %word3}, [%at + 4096];
  ld.global.v2.u64 {%word4, %word5}, [%at + 8192];
  ld.global.v2.u64 {%word6, %word7}, [%at + 12288];
  xor.b64 %word0, %word0, %word1;
  xor.b64 %word2, %word2, %word3;
  xor.b64 %word4, %word4, %word5;
  xor.b64 %word6, %word6, %word7;
  xor.b64 %word0, %word0, %word2;
  xor.b64 %word4, %word4, %word6;
  setp.ne.u64 %never, %word0, %word4;
  @%never st.global.u64 [%at], %word0;
  ret;
}
)";

/// For one multiprocessor and cycle.
double gpu_flops_per_cycle(const Chip::Flops& flops, DType operands, bool tf32) {
  if (is_half(operands)) return flops.half;
  if (bytes_of(operands) == 1) return 2 * flops.half;
  if (operands == DType::F32) return tf32 ? flops.half / 2 : flops.f32;
  return operands == DType::F64 ? flops.f64 : 128;
}

constexpr int kCpuTasks = 1024, kRounds = 4096, kChains = 12;

/// Reads a word of each cache line of its block, which brings in all of it.
void read_lines(const void* arguments, int64_t task, char*) {
  const auto* block = *static_cast<const volatile char* const*>(arguments) + task * kBytesPerBlock;
#pragma GCC unroll 8
  for (int64_t at = 0; at < kBytesPerBlock; at += 64) static_cast<void>(block[at] + 0);
}

/// One instruction in chains that never wait for each other, and its operations on 32-bit sums.
struct CpuProbe {
  CpuKernel* kernel;
  int flops;
};

void multiply_and_add(const void*, int64_t task, char*) {
  using Floats = float __attribute__((vector_size(16)));
  Floats sums[kChains] = {};
  const Floats step = Floats{} + static_cast<float>(task % 2);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; ++chain)
      sums[chain] = sums[chain] * step + static_cast<float>(chain);
  }
  [[maybe_unused]] volatile float kept = 0;
#pragma GCC unroll 12
  for (const Floats& sum : sums) kept = sum[0] + sum[1] + sum[2] + sum[3];
}

#define FLYBACK_CHAINS(instruction, r)                                                             \
  [](const void*, int64_t, char*) {                                                                \
    int rounds = kRounds;                                                                          \
    asm volatile("vzeroall\n1:\n.irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" instruction " %%" r "14, %%" r \
                 "15, %%" r "\\i\n.endr\ndec %0\njnz 1b\nvzeroupper"                               \
                 : "+r"(rounds)                                                                    \
                 :                                                                                 \
                 : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",   \
                   "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                  \
  }

#ifdef __x86_64__
/// A tile instruction takes as long as 16 of a vector, and so gets a sixteenth of the rounds.
template <bool IsInt8>
void multiply_tiles(const void*, int64_t, char*) {
  // Palette 1, with eight tiles of 16 rows by 64 bytes.
  alignas(64) std::array<uint8_t, 64> config = {1};
  for (const int tile : sequence(8)) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
  asm volatile("ldtilecfg %0" ::"m"(config));
  for (int round = 0; round < kRounds / 16 * kChains / 4; ++round) {
    if constexpr (IsInt8) asm volatile(".irp i,0,1,2,3\ntdpbssd %tmm6, %tmm4, %tmm\\i\n.endr");
    if constexpr (!IsInt8) asm volatile(".irp i,0,1,2,3\ntdpbf16ps %tmm6, %tmm4, %tmm\\i\n.endr");
  }
  asm volatile("tilerelease");
}
#endif

CpuProbe cpu_probe([[maybe_unused]] const Cpu& cpu, [[maybe_unused]] DType operands) {
#ifdef __x86_64__
  const bool is_narrow = bytes_of(operands) == 1;
  if (cpu.has.tiles && operands == DType::BF16) return {multiply_tiles<false>, 1024};
  if (cpu.has.tiles && is_narrow) return {multiply_tiles<true>, 2048};
  if (operands == DType::BF16 && cpu.has.bf16_dot) return {FLYBACK_CHAINS("vdpbf16ps", "zmm"), 64};
  if (is_narrow && cpu.has.int8_dot) return {FLYBACK_CHAINS("vpdpbusd", "zmm"), 128};
  if (cpu.vector_bytes == 64) return {FLYBACK_CHAINS("vfmadd231ps", "zmm"), 32};
  if (is_narrow && cpu.vector_bytes == 32) return {FLYBACK_CHAINS("vpmaddubsw", "ymm"), 64};
  if (cpu.vector_bytes == 32) return {FLYBACK_CHAINS("vfmadd231ps", "ymm"), 16};
#endif
  return {multiply_and_add, 8};
}

}  // namespace

Instruments::Instruments(runtime::Device& device)
    : device_(device), replay_(device.make_replay(device.target(), {false, false})) {
  if (!device.target().is_cuda()) return;
  const Bytes probes{kGpuProbes, nullptr};
  spin_ = device.load({"flyback_probe_spin", "", probes}, device.target());
  read_ = device.load({"flyback_probe_read", "", probes}, device.target());
  // Two empty kernels take one launch more than one does. The rest of that one's time is overhead.
  const auto time_of_empty = [&](size_t count) {
    const std::vector<Dispatch> empty(count, spin(0));
    std::vector<double> times = mapped(sequence(21), [&](int) { return time_all(empty, nullptr); });
    std::ranges::sort(times);
    return times[times.size() / 2];
  };
  const double one = time_of_empty(1), launch = time_of_empty(2) - one;
  overhead_ = std::clamp(one - launch, 0.0, 0.9 * one);
}

double Instruments::time_all(std::span<const Dispatch> dispatches, runtime::Stream stream) {
  if (spin_) replay_->run(std::array{spin(kHeadStartCycles)}, stream);
  return device_.time([&] { replay_->run(dispatches, stream); }, stream);
}

double Instruments::time(const Dispatch& dispatch, runtime::Stream stream) {
  constexpr double kResolution = 1e-8;
  return std::max(time_all({&dispatch, 1}, stream) - overhead_, kResolution);
}

double Instruments::best_time(const Dispatch& dispatch) {
  // Threads that have just woken can share one core for a while, so a CPU gets many more tries.
  return std::ranges::min(mapped(sequence(spin_ ? 7 : 25), [&](int) { return time(dispatch); }));
}

double Instruments::bytes_per_second() {
  const runtime::Memory memory = device_.allocate(kProbedBytes, 0x2c);
  return kProbedBytes / best_time({read_ ? read_.get() : reinterpret_cast<void*>(read_lines),
                                   kProbedBytes / kBytesPerBlock,
                                   kReadingThreads,
                                   0,
                                   {reinterpret_cast<uint64_t>(memory.get())}});
}

double Instruments::flops_per_second(DType operands, bool tf32) {
  const Target target = device_.target();
  if (target.is_cuda()) {
    const double clock = kClockCycles / best_time(spin(kClockCycles));
    return clock * target.processors * gpu_flops_per_cycle(target.chip().flops, operands, tf32);
  }
  const CpuProbe probe = cpu_probe(target.cpu(), operands);
  const double flops = 1.0 * kCpuTasks * kRounds * kChains * probe.flops;
  return flops / (bytes_of(operands) == 8 ? 2 : 1) /
         best_time({reinterpret_cast<void*>(probe.kernel), kCpuTasks});
}

}  // namespace flyback::report
