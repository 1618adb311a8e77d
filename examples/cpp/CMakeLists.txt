# A program on the installed library: cmake -S examples/cpp -B build-example -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(scan LANGUAGES CXX)

find_package(tegula 0.1 REQUIRED)
add_executable(scan scan.cpp)
target_link_libraries(scan PRIVATE tegula::tegula)
