// The part of the CUDA driver's interface that Flyback uses. It is loaded at run time, so one build
// works with and without a GPU, and needs no CUDA headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace flyback::runtime::cuda {

using Handle = void*;

struct Dimensions {
  unsigned x = 1, y = 1, z = 1;
};

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  Dimensions grid, block;
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  Handle function;
  Dimensions grid, block;
  unsigned shared_bytes;
  void** parameters;
  void** extra = nullptr;
  Handle kernel = nullptr, context = nullptr;
};

struct Edge {
  uint8_t from_port, to_port, type;
  std::array<uint8_t, 5> reserved = {};
};

inline constexpr int kOutOfMemory = 2;
inline constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76,
                     kMaxSharedBytes = 97;
inline constexpr int kStaticSharedBytes = 1, kMaxDynamicSharedBytes = 8, kSharedCarveout = 9;
inline constexpr int kProgrammaticSerialization = 6;
inline constexpr Edge kProgrammaticEdge{1, 0, 1};
inline constexpr unsigned kPortableMappedMemory = 3;
inline constexpr int kRelaxedCapture = 2, kCaptureActive = 1;
inline constexpr unsigned kNoDestructorSync = 1, kMoveReference = 1;

// Each entry: our name, the driver's, and the parameters. All return a status.
#define FLYBACK_CUDA_FUNCTIONS(X)                                                                \
  X(init, cuInit, unsigned)                                                                      \
  X(error_string, cuGetErrorString, int, const char**)                                           \
  X(device_get, cuDeviceGet, int*, int)                                                          \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                      \
  X(retain_context, cuDevicePrimaryCtxRetain, Handle*, int)                                      \
  X(push_context, cuCtxPushCurrent_v2, Handle)                                                   \
  X(pop_context, cuCtxPopCurrent_v2, Handle*)                                                    \
  X(synchronize, cuCtxSynchronize, void)                                                         \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                              \
  X(allocate, cuMemAlloc_v2, void**, size_t)                                                     \
  X(free, cuMemFree_v2, void*)                                                                   \
  X(allocate_host, cuMemHostAlloc, void**, size_t, unsigned)                                     \
  X(free_host, cuMemFreeHost, void*)                                                             \
  X(fill, cuMemsetD8_v2, void*, uint8_t, size_t)                                                 \
  X(upload, cuMemcpyHtoDAsync_v2, void*, const void*, size_t, Handle)                            \
  X(download, cuMemcpyDtoHAsync_v2, void*, const void*, size_t, Handle)                          \
  X(stream_synchronize, cuStreamSynchronize, Handle)                                             \
  X(stream_is_capturing, cuStreamIsCapturing, Handle, int*)                                      \
  X(stream_capture_info, cuStreamGetCaptureInfo_v3, Handle, int*, uint64_t*, Handle*, void*,     \
    void*, size_t*)                                                                              \
  X(user_object_create, cuUserObjectCreate, Handle*, void*, void (*)(void*), unsigned, unsigned) \
  X(graph_retain_user_object, cuGraphRetainUserObject, Handle, Handle, unsigned, unsigned)       \
  X(module_load, cuModuleLoadData, Handle*, const void*)                                         \
  X(module_unload, cuModuleUnload, Handle)                                                       \
  X(module_function, cuModuleGetFunction, Handle*, Handle, const char*)                          \
  X(function_attribute, cuFuncGetAttribute, int*, int, Handle)                                   \
  X(set_function_attribute, cuFuncSetAttribute, Handle, int, int)                                \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                       \
  X(graph_create, cuGraphCreate, Handle*, unsigned)                                              \
  X(graph_destroy, cuGraphDestroy, Handle)                                                       \
  X(graph_add_kernel, cuGraphAddKernelNode_v2, Handle*, Handle, Handle*, size_t,                 \
    const KernelNode*)                                                                           \
  X(graph_add_edges, cuGraphAddDependencies_v2, Handle, Handle*, Handle*, const Edge*, size_t)   \
  X(graph_instantiate, cuGraphInstantiateWithFlags, Handle*, Handle, uint64_t)                   \
  X(instance_destroy, cuGraphExecDestroy, Handle)                                                \
  X(instance_set_kernel, cuGraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelNode*)   \
  X(instance_launch, cuGraphLaunch, Handle, Handle)                                              \
  X(event_create, cuEventCreate, Handle*, unsigned)                                              \
  X(event_destroy, cuEventDestroy_v2, Handle)                                                    \
  X(event_record, cuEventRecord, Handle, Handle)                                                 \
  X(event_synchronize, cuEventSynchronize, Handle)                                               \
  X(event_elapsed, cuEventElapsedTime, float*, Handle, Handle)                                   \
  X(encode_tensor_map, cuTensorMapEncodeTiled, void*, int, uint32_t, uint64_t, const uint64_t*,  \
    const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int)                       \
  X(encode_im2col_map, cuTensorMapEncodeIm2col, void*, int, uint32_t, uint64_t, const uint64_t*, \
    const uint64_t*, const int*, const int*, uint32_t, uint32_t, const uint32_t*, int, int, int, \
    int)

struct Driver {
#define FLYBACK_DECLARE(name, exported, ...) int (*name)(__VA_ARGS__) = nullptr;
  FLYBACK_CUDA_FUNCTIONS(FLYBACK_DECLARE)
#undef FLYBACK_DECLARE
};

/// Throws if this machine has no driver or no GPU.
const Driver& driver();
/// Throws unless `status` is success. `doing` completes "cannot ...".
void check(int status, const char* doing);

/// While it lives, this thread may allocate, free and wait for other streams without ending a
/// capture in progress.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(RelaxedCapture&&) = delete;

 private:
  int mode_ = kRelaxedCapture;
};

/// Makes a context this thread's own for a while, in relaxed capture mode.
class Current {
 public:
  explicit Current(Handle context) { driver().push_context(context); }
  ~Current();
  Current(Current&&) = delete;

 private:
  RelaxedCapture relaxed_;
};

}  // namespace flyback::runtime::cuda
