// Runs one target's kernels on ops that arrive on standard input, and sends their memory back. See backend.py.
#include <cstdio>

#include "cpu/targets.h"

namespace {

struct Pointer {
  uint64_t place_in_ops, buffer, offset;
};

template <typename Element>
std::vector<Element> receive() {
  uint64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
  std::vector<Element> elements(bytes / sizeof(Element));
  if (std::fread(elements.data(), 1, bytes, stdin) != bytes) std::exit(1);
  return elements;
}

}  // namespace

int main() {
  using namespace orbitquant;
  cpu::Pool pool(2);
  while (true) {
    auto ops = receive<Op>();
    const auto pointers = receive<Pointer>();
    std::vector<std::vector<char>> buffers(receive<uint64_t>()[0]);
    for (auto& buffer : buffers) buffer = receive<char>();
    for (const Pointer& pointer : pointers) {
      const char* address = buffers[pointer.buffer].data() + pointer.offset;
      std::memcpy(reinterpret_cast<char*>(ops.data()) + pointer.place_in_ops, &address, sizeof address);
    }
    pool.run([&](cpu::Team& team) { cpu::ORBITQUANT_RUN(ops, team); });
    for (const auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    std::fflush(stdout);
  }
}
