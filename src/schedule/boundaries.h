// Why a kernel is not part of others. Each step of fusion notes its reasons where it decides.
#pragma once

#include <map>
#include <vector>

#include "base/error.h"

namespace flyback::schedule {

class Boundaries {
 public:
  Boundaries() = default;
  /// No two kernels start with the same identity.
  explicit Boundaries(int identity) : identities_{identity} {}

  /// It replaces an earlier note on the same two kernels.
  void note(const Boundaries& other, Refusal why) {
    for (const int identity : other.identities_) reasons_[identity] = why;
  }
  /// The two kernels have become one.
  void absorb(const Boundaries& other) {
    identities_.insert(identities_.end(), other.identities_.begin(), other.identities_.end());
    reasons_.insert(other.reasons_.begin(), other.reasons_.end());
  }
  /// Empty if no step tried to fuse the two.
  Refusal against(const Boundaries& other) const {
    for (const int identity : other.identities_) {
      if (reasons_.contains(identity)) return reasons_.at(identity);
    }
    return {};
  }

 private:
  std::vector<int> identities_;
  std::map<int, Refusal> reasons_;
};

inline constexpr Refusal kOverwrites = "it writes memory that that one reads or writes";
inline constexpr Refusal kOtherBranch = "they run on different branches";
inline constexpr Refusal kHostBetween = "the host reads or checks a value between them";

}  // namespace flyback::schedule
