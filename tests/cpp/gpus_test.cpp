#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/cubin.h"
#include "program/manifest.h"

namespace flyback {
namespace {

Target gpu(int sm) { return {.device = DeviceKind::Cuda, .sm = sm}; }

TEST(Gpus, ACubinRunsWithinItsFamilyButNotOnAJetson) {
  for (const auto& [here, code] : {std::pair(86, 80), {89, 86}, {87, 87}, {103, 100}, {121, 120}})
    EXPECT_TRUE(runs_cubin_of(gpu(here), gpu(code))) << code << " on " << here;
  for (const auto& [here, code] : {std::pair(87, 80), {87, 86}, {89, 87}, {80, 86}, {110, 100}})
    EXPECT_FALSE(runs_cubin_of(gpu(here), gpu(code))) << code << " on " << here;
}

TEST(Gpus, AFileMayBeForAnyGpuThatCanCompileOne) {
  for (const int sm : {80, 88, 101, 110, 130}) {
    program::Program written;
    written.target = gpu(sm);
    EXPECT_EQ(program::from_manifest(program::to_manifest(written)).target.sm, sm);
  }
}

}  // namespace
}  // namespace flyback
