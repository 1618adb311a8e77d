// Scans one channel whose state halves at each token: a prompt of two tokens, then a third from the saved state.
// On a GPU, the tensors hold device pointers and Device{DeviceKind::gpu, index}, and the context holds a stream.
#include <cmath>
#include <cstddef>
#include <iostream>
#include <numbers>
#include <vector>

#include <tegula/ssd.h>

namespace {

tegula::Tensor tensor(float* data, std::initializer_list<int64_t> shape) {
  return {data, tegula::DType::f32, tegula::Device{}, shape};
}

/// Reads and writes `state`.
std::vector<float> scan(std::vector<float> x, float& state) {
  const int64_t length = std::ssize(x);
  std::vector<float> ones(x.size(), 1);
  std::vector<float> out(x.size());
  float a = -std::numbers::ln2_v<float>;
  const tegula::StatePool states{tensor(&state, {1, 1, 1, 1})};
  const tegula::SsdScan call{.x = tensor(x.data(), {1, length, 1, 1}),  // [batch, length, heads, head_dim]
                             .dt = tensor(ones.data(), {1, length, 1}),
                             .A = tensor(&a, {1}),
                             .B = tensor(ones.data(), {1, length, 1, 1}),  // [batch, length, groups, state]
                             .C = tensor(ones.data(), {1, length, 1, 1}),
                             .out = tensor(out.data(), {1, length, 1, 1}),
                             .initial = states,
                             .final = states};
  std::vector<std::byte> workspace(tegula::ssd_scan_workspace(call));
  tegula::ssd_scan(call, {.workspace = workspace});
  return out;
}

}  // namespace

int main() try {
  float state = 0;
  const std::vector<float> prompt = scan({4, 1}, state);
  const std::vector<float> next = scan({0.5}, state);
  std::cout << prompt[0] << " " << prompt[1] << " " << next[0] << "\n";  // 4 3 2
  return std::abs(prompt[1] - 3) < 1e-5 && std::abs(next[0] - 2) < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {  // A bad argument throws tegula::InvalidArgument, which names it.
  std::cerr << error.what() << "\n";
  return 1;
}
