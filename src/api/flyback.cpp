// The C API. No exception leaves it.
#include <flyback/flyback.h>

#include <algorithm>

#include "api/call.h"
#include "api/listing.h"
#include "api/pool.h"
#include "runtime/dlpack.h"

using namespace flyback;

struct flyback_model {
  std::shared_ptr<const runtime::Model> loaded;
  api::Listing listing{*loaded};
};

struct flyback_session {
  api::Resources resources;
  runtime::Session state;

  runtime::Device& device() const { return state.model().device; }
};

namespace {

thread_local std::string last_error;

flyback_status failed(flyback_status status, const std::exception& error) {
  last_error = error.what();
  return status;
}

template <class Work>
flyback_status guarded(Work work) {
  try {
    work();
    return FLYBACK_OK;
  } catch (const runtime::OutOfMemory& error) {
    return failed(FLYBACK_OUT_OF_MEMORY, error);
  } catch (const std::bad_alloc& error) {
    return failed(FLYBACK_OUT_OF_MEMORY, error);
  } catch (const std::exception& error) {
    return failed(FLYBACK_ERROR, error);
  }
}

template <class T>
T& given(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail("'{}' must not be null", name);
  return *pointer;
}

decltype(api::Resources::allocate) allocation_by(const flyback_allocator* allocator,
                                                 runtime::Device& device) {
  if (allocator == nullptr)
    return std::bind_front(&api::Pool::take, std::make_shared<api::Pool>(device));
  return [own = *allocator](size_t bytes, runtime::Stream stream) -> runtime::Memory {
    void* memory = own.allocate(own.context, std::max<size_t>(bytes, 1), stream);
    if (memory == nullptr)
      throw runtime::OutOfMemory(text("the allocator cannot give {} bytes", bytes));
    return {memory, [own, stream](void* held) { own.release(own.context, held, stream); }};
  };
}

}  // namespace

const char* flyback_version() { return FLYBACK_VERSION; }
const char* flyback_last_error() { return last_error.c_str(); }

flyback_status flyback_load(const char* path, int gpu, flyback_model** model) {
  return guarded([&] {
    given(model, "model") = nullptr;
    *model = new flyback_model{
        std::make_shared<runtime::Model>(program::read_package(&given(path, "path")), gpu)};
  });
}

void flyback_model_free(flyback_model* model) { delete model; }

const flyback_entry* flyback_entries(const flyback_model* model, size_t* count) {
  *count = model->listing.entries().size();
  return model->listing.entries().data();
}

flyback_status flyback_session_new(const flyback_model* model, const flyback_allocator* allocator,
                                   flyback_session** session) {
  return guarded([&] {
    given(session, "session") = nullptr;
    runtime::Device& device = given(model, "model").loaded->device;
    *session = new flyback_session{{allocation_by(allocator, device), device.new_fault()},
                                   runtime::Session(model->loaded)};
  });
}

void flyback_session_free(flyback_session* session) { delete session; }

flyback_status flyback_run(flyback_session* session, const char* entry, const DLTensor* inputs,
                           size_t input_count, DLManagedTensor** outputs, size_t output_count,
                           void* stream) {
  return guarded([&] {
    if (input_count > 0) given(inputs, "inputs");
    if (output_count > 0) std::fill_n(&given(outputs, "outputs"), output_count, nullptr);
    runtime::Instance& instance =
        given(session, "session").state.entry(entry != nullptr ? entry : "");
    const std::vector<Result>& results = instance.signature().results;
    const size_t wanted =
        results.size() - std::ranges::count(results, Result::Kind::Literal, &Result::kind);
    if (output_count != wanted)
      fail("the program gives {} outputs, but there is room for {}", wanted, output_count);
    for (auto& [tensor, owner] : call(instance, {inputs, input_count}, session->resources, stream))
      *outputs++ = to_dlpack(std::move(tensor), std::move(owner));
  });
}

flyback_status flyback_synchronize(flyback_session* session, void* stream) {
  return guarded([&] {
    given(session, "session").device().download({}, stream);
    session->device().raise_fault(session->resources.fault.get());
  });
}

flyback_status flyback_read(flyback_session* session, const DLTensor* tensor, void* to,
                            size_t bytes, void* stream) {
  return guarded([&] {
    runtime::Device& device = given(session, "session").device();
    const runtime::Tensor from = runtime::from_dlpack(given(tensor, "tensor"));
    const Bytes elements =
        runtime::Device::open(from.device, from.ordinal).download_dense(from, stream);
    device.raise_fault(session->resources.fault.get());
    if (elements.view.size() != bytes)
      fail("the tensor has {} bytes, but there is room for {}", elements.view.size(), bytes);
    if (bytes > 0) elements.view.copy(&given(static_cast<char*>(to), "to"), bytes);
  });
}

flyback_status flyback_reset(flyback_session* session, void* stream) {
  return guarded([&] { given(session, "session").state.reset(stream); });
}

flyback_status flyback_copy_state(flyback_session* to, const flyback_session* from, void* stream) {
  return guarded([&] {
    if (&given(to, "to").state.model() != &given(from, "from").state.model())
      fail("the sessions are of different models");
    to->state.set_state(from->state.state(stream), stream);
  });
}

void flyback_seed(flyback_session* session, uint64_t seed) { session->resources.seeds.seed(seed); }
