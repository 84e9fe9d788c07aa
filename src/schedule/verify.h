// What must hold of a schedule. A failure is a bug in one of its steps.
#pragma once

#include "schedule/schedule.h"

namespace flyback::schedule {

void verify(const Schedule& schedule);

}  // namespace flyback::schedule
