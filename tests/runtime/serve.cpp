// Runs a .fly file where neither Python nor the compiler is, such as under an emulator. For each
// line "INPUTS OUTPUTS" of two safetensors files it makes a call, and then prints a line.
#include <iostream>

#include "runtime/host_call.h"
#include "runtime/model.h"

int main(int count, char** words) try {
  using namespace flyback;
  if (count != 2) throw std::invalid_argument("usage: serve MODEL.fly");
  runtime::Session session(std::make_shared<runtime::Model>(program::read_package(words[1])));
  uint64_t seed = 0;
  for (std::string inputs, outputs; std::cin >> inputs >> outputs;) {
    runtime::HostCall call(session.entry(""), read_safetensors(inputs).tensors, seed++);
    call.run();
    write_safetensors(outputs, {{}, call.results()});
    std::cout << "done\n" << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
