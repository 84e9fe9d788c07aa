// Draws tokens from the `llama` workload, and prints each with its logit.
//
//   decode llama.fly FIRST_TOKEN STEPS
//
// The session holds the model's cache from step to step. The file decides the device.
#include <flyback/flyback.hpp>
#include <iostream>

int main(int count, char** words) try {
  if (count != 4) throw std::invalid_argument("usage: decode MODEL.fly FIRST_TOKEN STEPS");
  const flyback::Model model(words[1]);
  const flyback_entry& step = model.entries()[0];
  if (step.input_count != 2 || step.output_count != 2)
    throw std::invalid_argument("the model must map a token and a position to logits and a token");

  flyback::Session session(model);
  int32_t token = std::stoi(words[2]);
  for (int64_t position = 0; position < std::stoi(words[3]); ++position) {
    const auto outputs = session.run(step.name, {flyback::host_tensor(&token, step.inputs[0]),
                                                 flyback::host_tensor(&position, step.inputs[1])});
    token = session.read<int32_t>(outputs[1]->dl_tensor).at(0);
    std::cout << token << " " << session.read<float>(outputs[0]->dl_tensor).at(token) << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << "decode: " << error.what() << "\n";
  return 2;
}
