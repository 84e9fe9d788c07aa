// Shared libraries that are loaded at run time.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace flyback {

class Library {
 public:
  /// Empty if the dynamic loader cannot load `name`.
  static std::optional<Library> open(const std::string& name);
  static bool is_loaded(const std::string& name);
  /// Loads a library from its file's content.
  static Library from_image(std::string_view image);
  /// Throws if that content is for another family of processors.
  static void require_this_processor(std::string_view image);

  /// Points `function` at the exported function `name`.
  template <class Function>
  void bind(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(find(name));
  }

 private:
  explicit Library(std::shared_ptr<void> handle) : handle_(std::move(handle)) {}
  void* find(const char* name) const;

  std::shared_ptr<void> handle_;
};

}  // namespace flyback
