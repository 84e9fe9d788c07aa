#include "graphs.h"
#include "rewrite/passes.h"

namespace flyback {
namespace {

using namespace graph;
using testing::HasSubstr;

class Rewriting : public WithGraph {
 protected:
  /// Codes [8, 2, 64] times a scale for each 64, as a B.
  Value dequantized(Role role) {
    const Value codes = cast(input({8, 2, 64}, DType::I8, role), DType::BF16);
    return reshape((codes - 3) * input({8, 2, 1}, DType::BF16, role), {8, 128});
  }

  std::vector<rewrite::Remark> remarks_;
  rewrite::Context context_{[](const Parameter&) { return rewrite::ValueRange{0, 7, true}; },
                            &remarks_};
};

TEST_F(Rewriting, FrozenCodesArePackedInTheFewestBits) {
  const GraphPtr found = rewrite::recognise_quantized(
      returning(contract(input({3, 128}), dequantized(Role::Constant))), context_);
  expect_same_result(found);
  EXPECT_THAT(found->str(), HasSubstr("contraction<int4 in 1x64, zero points, scales>"));
}

TEST_F(Rewriting, LiveCodesStayBytes) {
  const GraphPtr found = rewrite::recognise_quantized(
      returning(contract(input({3, 128}), dequantized(Role::Tensor))), context_);
  expect_same_result(found);
  EXPECT_THAT(found->str(), HasSubstr("contraction<int8 in 1x64"));
}

TEST_F(Rewriting, OtherArithmeticOnCodesIsRemarkedOn) {
  rewrite::recognise_quantized(
      returning(contract(input({3, 128}), exp(dequantized(Role::Constant)))), context_);
  ASSERT_EQ(remarks_.size(), 1);
  EXPECT_THAT(remarks_[0].message, HasSubstr("was not recognised"));
}

TEST_F(Rewriting, AWindowBecomesKeyRanges) {
  const Value q = input({1, 2, 12, 8}, DType::F32);
  const Shape scores = {1, 2, 12, 12};
  const Value distance = iota(graph_, axes_of(scores)[2] - axes_of(scores)[3], DType::I64, scores);
  const Value bias = where(abs(distance) < 3, fill(graph_, 0, DType::F32), -INFINITY);
  const GraphPtr found = rewrite::split_scores(
      returning(attention({0.1}, {.q = q, .k = q, .v = q, .bias = bias}).output), context_);
  expect_same_result(found);
  EXPECT_THAT(rebuild(*found)->str(), HasSubstr("attention<key_begin, key_end>"));
}

TEST_F(Rewriting, OnlyWhatIsReadIsComputed) {
  const Value all = contract(input({40, 16}), input({8, 16}));
  const GraphPtr found =
      rewrite::narrow(returning(graph::select(exp(all * 0.01), 0, 39)), context_);
  expect_same_result(found);
  EXPECT_THAT(rebuild(*found)->str(), HasSubstr("f32[1, 1, 8] = contraction"));
}

}  // namespace
}  // namespace flyback
