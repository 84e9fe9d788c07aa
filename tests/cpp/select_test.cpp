#include "graphs.h"
#include "select/passes.h"

namespace flyback {
namespace {

using namespace graph;
using testing::HasSubstr;
using testing::Not;

class Selecting : public WithGraph {
 protected:
  select::Context on(std::string_view arch) {
    return {{{}, &remarks_}, Target::named(DeviceKind::Cuda, arch)};
  }

  std::vector<rewrite::Remark> remarks_;
};

TEST_F(Selecting, HeadsThatShareTheirKeysBecomeRows) {
  const auto shared = [&] { return expand(input({2, 1, 9, 8}), {2, 4, 9, 8}); };
  const Value q = input({2, 4, 1, 8});
  const GraphPtr packed =
      select::pack_gqa(returning(attention({0.1}, {q, shared(), shared()}).output), on("sm_90"));
  expect_same_result(packed);
  EXPECT_THAT(packed->str(), HasSubstr("bf16[2, 1, 4, 8], f32[2, 1, 4] = attention"));
}

TEST_F(Selecting, Float8IsWidenedOnlyWithoutItsTensorCores) {
  returning(contract(input({4, 32}, DType::E4M3), input({4, 32}, DType::E4M3)));
  EXPECT_EQ(select::widen_float8(graph_, on("sm_89")), nullptr);
  expect_same_result(select::widen_float8(graph_, on("sm_80")));
  EXPECT_EQ(remarks_.size(), 1);
}

TEST_F(Selecting, AThinGemmIsAReduction) {
  const GraphPtr reduced =
      select::reduce_thin_gemms(returning(contract(input({5, 9}), input({1, 9}))), on("sm_90"));
  expect_same_result(reduced);
  EXPECT_THAT(reduced->str(), Not(HasSubstr("contraction")));
}

TEST_F(Selecting, ALongScanIsSplit) {
  returning(scan(input({9000}, DType::I32), Combiner::Sum));
  expect_same_result(select::split_long_rows(graph_, on("sm_90")));
}

TEST_F(Selecting, ATriangleGetsRangesOfK) {
  const Indices at = axes_of({129, 512});
  const Value is_kept = iota(graph_, non_negative(at[0] - at[1]), DType::Bool, {129, 512});
  const GraphPtr ranged = select::skip_zeros(
      returning(contract(where(is_kept, input({129, 512}), 0), input({4, 512}))), on("sm_90"));
  expect_same_result(ranged);
  EXPECT_THAT(ranged->str(), HasSubstr("K ranges"));
}

TEST_F(Selecting, AnUnboundedBatchHasAVariantOfFewRows) {
  const Expr batch = Expr::size("batch", 1, symbolic::kUnbounded, 64);
  const Target gpu = on("sm_90").target;
  const select::Selected selected = select::select_kernels(
      returning(contract(input({batch, 256}), input({256, 256}))), gpu, gpu, {});
  EXPECT_THAT(selected.variants.front().graph->str(), HasSubstr("contraction<skinny>"));
  EXPECT_THAT(selected.variants.back().graph->str(), Not(HasSubstr("skinny")));
  const auto serves = [&](int64_t rows) {
    return evaluate(selected.variants.front().condition, [&](Expr) { return rows; }) != 0;
  };
  EXPECT_TRUE(serves(16));
  EXPECT_FALSE(serves(17));
}

TEST(Families, TheSkinnyGemmSaysWhyNot) {
  const Target gpu = Target::named(DeviceKind::Cuda, "sm_89");
  select::GemmProblem problem;
  problem.a_dtype = DType::BF16, problem.m = problem.most_m = 16, problem.n = 64, problem.k = 4096;
  EXPECT_EQ(skinny_refusal(problem, gpu), "");
  problem.how.b_format = {.codes = OperandFormat::Codes::Int4, .block = {1, 32}};
  problem.k = 1 << 20;
  EXPECT_NE(skinny_refusal(problem, gpu), "");
}

}  // namespace
}  // namespace flyback
