#pragma once

#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

namespace flyback {

/// A file in the making. It gets a name only once it is whole, so a kill leaves nothing behind.
/// Some file systems, such as NFS, have no files without names, and there it has one all along.
class Draft {
 public:
  /// It takes the permissions of the file that it is to replace. A symbolic link stays, and the
  /// file that it leads to is replaced.
  explicit Draft(const std::string& path);
  ~Draft();
  Draft(Draft&&) = delete;

  void append(std::string_view bytes) const;
  void publish() const;

 private:
  void check(bool succeeded) const;

  std::string path_, name_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
  bool is_named_ = false;
};

/// Throws now what writing would throw only after long work.
inline void require_writable(const std::string& path) { const Draft probe(path); }

}  // namespace flyback
