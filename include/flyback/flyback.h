/* Runs `.fly` files from C. flyback.hpp wraps this for C++.
 *
 * A model holds the kernels and the weights, and any number of threads may share it. A session
 * adds one copy of the state, and serves one thread at a time. A `stream` is a `cudaStream_t` or a
 * `CUstream`; null is the default stream, and a CPU ignores it.
 */
#ifndef FLYBACK_FLYBACK_H
#define FLYBACK_FLYBACK_H

#include <stddef.h>
#include <stdint.h>

/* A copy is installed beside this file. Include your own first to use that instead. */
#include "dlpack/dlpack.h"

#pragma GCC visibility push(default)
#ifdef __cplusplus
extern "C" {
#endif

typedef struct flyback_model flyback_model;
typedef struct flyback_session flyback_session;

/* After either failure, the model and the session are still usable. */
typedef enum { FLYBACK_OK, FLYBACK_ERROR, FLYBACK_OUT_OF_MEMORY } flyback_status;

/* An input or an output. An integer is an int64 tensor with no dimensions, on the CPU. */
typedef struct {
  const char* name;
  const char* description; /* For people, such as "float32[s0, 4]". */
  DLDevice device;
  DLDataType dtype;
  int ndim;
  const int64_t* shape; /* -1 stands for a dynamic size. */
  int is_written;       /* Whether a call changes this input in place. */
} flyback_argument;

typedef struct {
  const char* name;
  const flyback_argument* inputs;
  size_t input_count;
  const flyback_argument* outputs;
  size_t output_count;
} flyback_entry;

/* Memory on the model's device, aligned to 256 bytes. `allocate` returns null if it has none.
 * `release` may come while work on that stream still uses the memory. */
typedef struct {
  void* context;
  void* (*allocate)(void* context, size_t bytes, void* stream);
  void (*release)(void* context, void* memory, void* stream);
} flyback_allocator;

const char* flyback_version(void);
/* The cause of this thread's last failure, until its next. */
const char* flyback_last_error(void);

/* `gpu` is the device's index if the file is for CUDA. The file holds native code, so trust it as
 * you would a library. */
flyback_status flyback_load(const char* path, int gpu, flyback_model** model);
/* Its sessions and their outputs stay valid. */
void flyback_model_free(flyback_model* model);
/* They live as long as the model. */
const flyback_entry* flyback_entries(const flyback_model* model, size_t* count);

/* Outputs and temporaries come from `allocator`. With null, the session keeps a pool: release an
 * output only after any use of it on another stream than its call's has ended. */
flyback_status flyback_session_new(const flyback_model* model, const flyback_allocator* allocator,
                                   flyback_session** session);
void flyback_session_free(flyback_session* session);

/* Calls an entry point (null means the first). On a GPU it queues the work and returns, except that
 * it waits to copy an input that is in host memory or has other strides than at the export.
 * The caller owns each output, and frees it with its `deleter`. A failure gives no outputs. */
flyback_status flyback_run(flyback_session* session, const char* entry, const DLTensor* inputs,
                           size_t input_count, DLManagedTensor** outputs, size_t output_count,
                           void* stream);
/* Waits for the stream, and fails if a kernel of this session has met an error, such as an index
 * out of range. */
flyback_status flyback_synchronize(flyback_session* session, void* stream);
/* Does the same, and copies a tensor's elements, in row-major order, into exactly `bytes` bytes of
 * host memory. */
flyback_status flyback_read(flyback_session* session, const DLTensor* tensor, void* to,
                            size_t bytes, void* stream);
/* Gives the state the values that it had at the export, after the stream's earlier work. */
flyback_status flyback_reset(flyback_session* session, void* stream);
/* Gives `to` the state that `from`, a session of the same model, has after the stream's earlier
 * work. It waits for that. */
flyback_status flyback_copy_state(flyback_session* to, const flyback_session* from, void* stream);
/* Makes random operators repeatable. A new session has a random seed. */
void flyback_seed(flyback_session* session, uint64_t seed);

#ifdef __cplusplus
}
#endif
#pragma GCC visibility pop

#endif
