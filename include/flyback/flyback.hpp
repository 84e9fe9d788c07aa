// Runs `.fly` files from C++20. It adds ownership and exceptions to flyback.h, which says what each
// function does.
#pragma once

#include <flyback/flyback.h>

#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace flyback {
inline namespace v1 {

struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};

struct OutOfMemory : Error {
  using Error::Error;
};

namespace detail {

inline void check(flyback_status status) {
  if (status == FLYBACK_OUT_OF_MEMORY) throw OutOfMemory(flyback_last_error());
  if (status != FLYBACK_OK) throw Error(flyback_last_error());
}

struct Free {
  void operator()(flyback_model* model) const { flyback_model_free(model); }
  void operator()(flyback_session* session) const { flyback_session_free(session); }
  void operator()(DLManagedTensor* tensor) const { tensor->deleter(tensor); }
};

}  // namespace detail

using Output = std::unique_ptr<DLManagedTensor, detail::Free>;

/// Describes row-major elements in host memory. It points at `data` and `shape`, and owns neither.
inline DLTensor host_tensor(const void* data, DLDataType dtype, std::span<const int64_t> shape) {
  return {const_cast<void*>(data),
          {kDLCPU, 0},
          static_cast<int>(shape.size()),
          dtype,
          const_cast<int64_t*>(shape.data()),
          nullptr,
          0};
}

/// The same for an input whose shape is fixed.
inline DLTensor host_tensor(const void* data, const flyback_argument& input) {
  return host_tensor(data, input.dtype, {input.shape, static_cast<size_t>(input.ndim)});
}

class Model {
 public:
  explicit Model(const std::string& path, int gpu = 0) {
    flyback_model* loaded = nullptr;
    detail::check(flyback_load(path.c_str(), gpu, &loaded));
    handle_.reset(loaded, detail::Free());
  }

  std::span<const flyback_entry> entries() const {
    size_t count = 0;
    const flyback_entry* first = flyback_entries(handle_.get(), &count);
    return {first, count};
  }

 private:
  friend class Session;

  std::shared_ptr<flyback_model> handle_;
};

class Session {
 public:
  explicit Session(Model model, const flyback_allocator* allocator = nullptr)
      : model_(std::move(model)) {
    flyback_session* made = nullptr;
    detail::check(flyback_session_new(model_.handle_.get(), allocator, &made));
    handle_.reset(made);
  }

  std::vector<Output> run(const std::string& entry, const std::vector<DLTensor>& inputs,
                          void* stream = nullptr) {
    std::vector<DLManagedTensor*> made;
    for (const flyback_entry& known : model_.entries()) {
      if (entry == known.name) made.resize(known.output_count);
    }
    std::vector<Output> outputs(made.size());
    detail::check(flyback_run(handle_.get(), entry.c_str(), inputs.data(), inputs.size(),
                              made.data(), made.size(), stream));
    for (size_t i = 0; i < made.size(); ++i) outputs[i].reset(made[i]);
    return outputs;
  }

  /// `Element` must be as large as the tensor's dtype.
  template <class Element>
  std::vector<Element> read(const DLTensor& tensor, void* stream = nullptr) {
    size_t count = 1;
    for (int axis = 0; axis < tensor.ndim; ++axis) count *= tensor.shape[axis];
    std::vector<Element> elements(count);
    read(tensor, elements.data(), count * sizeof(Element), stream);
    return elements;
  }
  void read(const DLTensor& tensor, void* to, size_t bytes, void* stream = nullptr) {
    detail::check(flyback_read(handle_.get(), &tensor, to, bytes, stream));
  }

  void synchronize(void* stream = nullptr) {
    detail::check(flyback_synchronize(handle_.get(), stream));
  }
  void reset(void* stream = nullptr) { detail::check(flyback_reset(handle_.get(), stream)); }
  void copy_state_from(const Session& other, void* stream = nullptr) {
    detail::check(flyback_copy_state(handle_.get(), other.handle_.get(), stream));
  }
  void seed(uint64_t seed) { flyback_seed(handle_.get(), seed); }

 private:
  Model model_;
  std::unique_ptr<flyback_session, detail::Free> handle_;
};

}  // namespace v1
}  // namespace flyback
