#include "schedule/schedule.h"

#include "graphs.h"
#include "loops/verify.h"
#include "schedule/verify.h"
#include "select/select.h"

namespace flyback {
namespace {

using namespace graph;

using testing::HasSubstr;
using testing::ThrowsMessage;

class Scheduling : public WithGraph {
 protected:
  loops::Module loops_for(Value result) {
    return loops::lower(
        *select::select_kernels(returning(result), gpu_, gpu_, {}).variants[0].graph,
        /*on_gpu=*/true);
  }
  schedule::Schedule schedule_for(Value result) {
    return schedule::schedule(loops_for(result), {gpu_});
  }

 private:
  Target gpu_ = Target::named(DeviceKind::Cuda, "sm_90");
};

TEST_F(Scheduling, SoftmaxOfAnySizeIsOneKernelWithNoTemporaries) {
  const Value x = input({Expr::size("rows", 1, 9999, 8), 3, Expr::size("columns", 1, 9999, 50)});
  const schedule::Schedule plan = schedule_for(softmax(x + x));
  EXPECT_EQ(plan.kernels.size(), 1);
  EXPECT_EQ(plan.memory.arena_bytes, 0);
}

TEST_F(Scheduling, ANormAndAGatedPairOfGemmsAreOneKernel) {
  const Value x = input({1, 256}), normed = cast(x * map(Op::Rsqrt, {mean(x * x)}), DType::BF16);
  const Value gate = cast(contract(normed, input({512, 256})), DType::BF16);
  const Value up = cast(contract(normed, input({512, 256})), DType::BF16);
  const schedule::Schedule plan = schedule_for(gate * up);
  ASSERT_EQ(plan.kernels.size(), 1);
  EXPECT_FALSE(plan.kernels[0].prologue.empty());
  EXPECT_EQ(heavy_scalars(plan.module, plan.kernels[0].parts[0]).size(), 2);
}

TEST_F(Scheduling, ACacheIsWrittenInPlace) {
  const Value cache = input({1000, 64});
  const Value updated = scatter_along(cache, 0, input({1, 64}, DType::I64), input({1, 64}));
  write_first_input(updated);
  const schedule::Schedule plan = schedule_for(sum(updated));
  EXPECT_EQ(plan.kernels.size(), 2);
  EXPECT_EQ(plan.memory.arena_bytes, 0);
}

TEST_F(Scheduling, TemporariesTakeTurnsInTheArena) {
  Value x = input({1024, 1024});
  const Value weight = input({1024, 1024});
  for (int layer = 0; layer < 9; ++layer) x = cast(contract(x, weight), DType::BF16);
  EXPECT_EQ(schedule_for(x).memory.arena_bytes, 2 * 1024 * 1024 * 2);
}

TEST_F(Scheduling, FusionSaysWhyItStopped) {
  const Value y = contract(input({64, 256}), input({512, 256}));
  const schedule::Schedule plan = schedule_for(sum(y));
  ASSERT_EQ(plan.kernels.size(), 2);
  EXPECT_THAT(plan.kernels[1].boundaries.against(plan.kernels[0].boundaries),
              HasSubstr("reduces whole rows"));
}

TEST_F(Scheduling, TheVerifierSeesNestsOutOfOrder) {
  loops::Module module = loops_for(softmax(input({4, 99})));
  verify(module);
  std::ranges::reverse(module.nests);
  EXPECT_THAT([&] { verify(module); }, ThrowsMessage<Error>(HasSubstr("before it is written")));
}

TEST_F(Scheduling, TheVerifierSeesTemporariesThatOverlap) {
  Value x = input({512, 512});
  const Value weight = input({512, 512});
  for (int layer = 0; layer < 3; ++layer) x = cast(contract(x, weight), DType::BF16);
  schedule::Schedule plan = schedule_for(x);
  verify(plan);
  for (auto& [buffer, offset] : plan.memory.offsets) offset = 0;
  EXPECT_THAT([&] { verify(plan); }, ThrowsMessage<Error>(HasSubstr("has taken its place")));
}

}  // namespace
}  // namespace flyback
