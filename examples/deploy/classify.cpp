// Runs the `vit` workload on one image, and prints the best class with its score.
//
//   classify vit.fly IMAGE
//
// IMAGE holds the input's bfloat16 elements and nothing else. The file decides the device.
#include <algorithm>
#include <bit>
#include <flyback/flyback.hpp>
#include <fstream>
#include <iostream>
#include <numeric>

int main(int count, char** words) try {
  if (count != 3) throw std::invalid_argument("usage: classify MODEL.fly IMAGE");
  const flyback::Model model(words[1]);
  const flyback_entry& entry = model.entries()[0];
  if (entry.input_count != 1) throw std::invalid_argument("the model must take one image");

  const flyback_argument& input = entry.inputs[0];
  const int64_t bytes = std::accumulate(input.shape, input.shape + input.ndim,
                                        int64_t{input.dtype.bits / 8}, std::multiplies());
  std::ifstream file(words[2], std::ios::binary);
  const std::string image(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(image) != bytes)
    throw std::invalid_argument(std::string(words[2]) + " must hold " + input.description);

  flyback::Session session(model);
  const auto outputs = session.run(entry.name, {flyback::host_tensor(image.data(), input)});
  std::vector<float> scores;
  for (const uint32_t bfloat16 : session.read<uint16_t>(outputs.at(0)->dl_tensor))
    scores.push_back(std::bit_cast<float>(bfloat16 << 16));
  const auto best = std::ranges::max_element(scores);
  std::cout << best - scores.begin() << " " << *best << "\n";
} catch (const std::exception& error) {
  std::cerr << "classify: " << error.what() << "\n";
  return 2;
}
