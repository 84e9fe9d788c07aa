#include <gmock/gmock.h>

#include <filesystem>

#include "base/error.h"
#include "program/program.h"
#include "symbolic/syntax.h"

namespace flyback {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// A `.fly` file with one of each part, small enough to damage in every way.
std::string small_file() {
  program::Program program;
  program.signature.parameters = {{"w", Role::Constant, {DType::I8, {3}, {1}}}};
  program.codes = {{"kernel", "source", Bytes::own("binary"), Bytes::own("ptx")}};
  program.steps = {program::Launch()};
  const std::string path = testing::TempDir() + "flyback-" + std::to_string(getpid());
  program::write_package(path, {{{"forward", program}}, {{"w", Bytes::own("abc")}}});
  std::string content(map_file(path).view);
  std::filesystem::remove(path);
  return content;
}

TEST(Files, EveryFlippedBitIsRefused) {
  std::string file = small_file();
  ASSERT_EQ(program::parse_package(Bytes::own(file)).weights.at("w").view, "abc");
  for (size_t bit = 0; bit < file.size() * 8; ++bit) {
    file[bit / 8] ^= static_cast<char>(1 << bit % 8);
    ASSERT_THROW(program::parse_package({file, nullptr}), Error) << "bit " << bit;
    file[bit / 8] ^= static_cast<char>(1 << bit % 8);
  }
}

TEST(Files, EveryTruncationIsNamed) {
  const std::string file = small_file();
  for (size_t size = 1; size < file.size(); ++size) {
    ASSERT_THAT([&] { program::parse_package(Bytes::own(file.substr(0, size))); },
                ThrowsMessage<Error>(HasSubstr("truncated")))
        << size << " bytes";
  }
}

TEST(Files, FormulasPastALimitAreRefused) {
  std::string product = "1", sum = "s0";
  for (int i = 0; i < 40; ++i) product += text(" * (s{} + 1)", i);
  for (int i = 0; i < 20'000; ++i) sum += " + 1";
  for (const std::string& formula : {std::string(300, '(') + "1", product, sum}) {
    EXPECT_THAT(
        [&] {
          symbolic::parse(formula,
                          [](const std::string& name) { return Expr::size(name, 1, 2, 1); });
        },
        ThrowsMessage<Error>(HasSubstr("limit")));
  }
}

}  // namespace
}  // namespace flyback
