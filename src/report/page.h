#pragma once

#include "base/embedded.h"

namespace flyback::report {

/// The files under `page/`, of which every HTML report is made.
EmbeddedFiles page_files();

}  // namespace flyback::report
