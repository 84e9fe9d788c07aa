// The files under `page/`, of which every HTML report is made.
#pragma once

#include <span>
#include <string_view>

namespace flyback::report {

struct PageFile {
  std::string_view name, content;
};

std::span<const PageFile> page_files();

}  // namespace flyback::report
