#include "packaging/reweight.h"

#include <filesystem>
#include <set>

#include "base/aligned.h"
#include "base/draft.h"
#include "base/error.h"
#include "base/safetensors.h"
#include "base/util.h"
#include "packaging/pack.h"
#include "packaging/recipe.h"
#include "packaging/value_range.h"

namespace flyback::packaging {
namespace {

std::set<std::string> files_in(const std::string& path) {
  if (!std::filesystem::is_directory(path)) return {path};
  std::set<std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    if (entry.path().extension() == ".safetensors") files.insert(entry.path());
  }
  if (files.empty()) fail("{} has no safetensors file", path);
  return files;
}

std::string described(const rewrite::ValueRange& range) {
  if (range.is_e2m1) return "the 16 numbers of e2m1";
  return text("{}{}numbers from {} to {}{}", range.is_ascending ? "ascending " : "",
              range.whole ? "whole " : "", range.low, range.high,
              range.is_balanced ? ", each equally often" : "");
}

class Checkpoint {
 public:
  explicit Checkpoint(const std::vector<std::string>& paths) {
    for (const std::string& path : paths) {
      for (const std::string& file : files_in(path)) {
        for (const StoredTensor& tensor : read_safetensors(file).tensors) {
          if (!tensors_.try_emplace(tensor.name, tensor).second)
            fail("the tensor '{}' is in more than one file", tensor.name);
        }
      }
    }
  }

  /// In the layout that it had at the export. Entry points get the same memory, and so share it.
  Bytes content_of(const Source& source) {
    if (source.kept || source.names.empty()) return source.kept.value_or(Bytes());
    const StoredTensor& tensor = find(source);
    const std::vector<int64_t> shape = mapped(source.spec.shape, std::mem_fn(&Expr::hint)),
                               strides = mapped(source.spec.strides, std::mem_fn(&Expr::hint));
    if (tensor.dtype != source.spec.dtype || tensor.shape != shape) {
      fail("the tensor '{}' must be {}[{}], but is {}[{}]", tensor.name, source.spec.dtype,
           join(shape), tensor.dtype, join(tensor.shape));
    }
    const auto [known, is_new] = contents_.try_emplace({tensor.name, strides});
    if (is_new) {
      const runtime::Tensor dense{const_cast<char*>(tensor.data.view.data()), tensor.dtype, shape,
                                  runtime::dense_strides(shape)};
      known->second =
          strides == dense.strides ? aligned(tensor.data) : with_strides(dense, strides);
    }
    if (source.assumed && !is_within(value_range(known->second, source.spec), *source.assumed)) {
      fail("the kernels rely on '{}' holding {}, but it has {}: export the model again",
           tensor.name, described(*source.assumed),
           described(value_range(known->second, source.spec)));
    }
    return known->second;
  }

 private:
  /// A checkpoint may hold a tied tensor under any of its names.
  const StoredTensor& find(const Source& source) const {
    const StoredTensor* found = nullptr;
    for (const std::string& name : source.names) {
      const auto own = tensors_.find(name);
      if (own == tensors_.end()) continue;
      if (found != nullptr && found->data.view != own->second.data.view)
        fail("the tensors '{}' and '{}' were tied at the export, but differ", found->name, name);
      if (found == nullptr) found = &own->second;
    }
    if (found == nullptr) fail("the tensor '{}' is missing", source.names[0]);
    return *found;
  }

  std::map<std::string, StoredTensor> tensors_;
  std::map<std::pair<std::string, std::vector<int64_t>>, Bytes> contents_;
};

}  // namespace

void reweight(const std::string& input, const std::vector<std::string>& checkpoints,
              const std::string& output) {
  require_writable(output);
  const program::Package old = program::read_package(input);
  Checkpoint checkpoint(checkpoints);
  program::Package package{old.entries, {}, {}};
  Store store(package);
  std::vector<Recipe> recipes;
  for (auto& [name, entry] : package.entries) {
    const Recipe& recipe = recipes.emplace_back(read_recipe(old, recipes.size()));
    const std::vector<Bytes> contents =
        mapped(recipe.sources, [&](const Source& source) { return checkpoint.content_of(source); });
    runtime::Device& device = runtime::Device::open(recipe.packer.target.device);
    store.fill(entry, runtime::Executable(recipe.packer, device), names_of(recipe), contents);
  }
  for (const int i : sequence(recipes.size())) save_recipe(package, i, recipes[i]);
  write_package(output, package);
}

}  // namespace flyback::packaging
