// Scans two tokens of one channel, with a state that halves at each step.
#include <cmath>
#include <cstddef>
#include <iostream>
#include <numbers>
#include <vector>

#include <tegula/ssd.h>

int main() try {
  float x[] = {4, 1};
  float ones[] = {1, 1};
  float a = -std::numbers::ln2_v<float>;
  float out[2] = {};

  const auto tensor = [](float* data, std::initializer_list<int64_t> shape) {
    return tegula::Tensor(data, tegula::DType::f32, tegula::Device{}, shape);
  };
  const tegula::SsdScan scan{.x = tensor(x, {1, 2, 1, 1}),
                             .dt = tensor(ones, {1, 2, 1}),
                             .A = tensor(&a, {1}),
                             .B = tensor(ones, {1, 2, 1, 1}),
                             .C = tensor(ones, {1, 2, 1, 1}),
                             .out = tensor(out, {1, 2, 1, 1})};
  std::vector<std::byte> workspace(tegula::ssd_scan_workspace(scan));
  tegula::ssd_scan(scan, {.workspace = workspace});

  std::cout << out[0] << " " << out[1] << "\n";
  return std::abs(out[0] - 4) < 1e-5 && std::abs(out[1] - 3) < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
