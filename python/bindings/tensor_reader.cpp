#include "tensor_reader.h"

#include "runtime/dlpack.h"

namespace flyback::python {
namespace {

template <class T>
const T* contents(nb::handle capsule, const char* name) {
  const void* held = PyCapsule_GetPointer(capsule.ptr(), name);
  if (held == nullptr) throw nb::python_error();
  return static_cast<const T*>(held);
}

}  // namespace

/// The start of `DLPackExchangeAPI` in major version 1. Debian's header is too old to have it.
struct TensorReader::ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void *allocate, *from_object, *to_object;
  int (*view)(void* object, DLTensor* out);
};

runtime::Tensor TensorReader::operator()(nb::handle tensor) {
  if (!tensor.type().is(type_)) {
    type_ = nb::borrow(tensor.type());
    const nb::object offered = nb::getattr(type_, "__dlpack_c_exchange_api__", nb::none());
    api_ = offered.is_none() ? nullptr : contents<ExchangeApi>(offered, "dlpack_exchange_api");
    while (api_ != nullptr && api_->major != 1) api_ = api_->older;
  }
  if (api_ == nullptr || api_->view == nullptr)
    return runtime::from_dlpack(*contents<DLTensor>(tensor.attr("__dlpack__")(), "dltensor"));
  DLTensor viewed{};
  if (api_->view(tensor.ptr(), &viewed) != 0) throw nb::python_error();
  return runtime::from_dlpack(viewed);
}

}  // namespace flyback::python
