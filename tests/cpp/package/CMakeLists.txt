# A user's project, which the test `package` builds against the installed library.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

find_package(tegula 0.1 REQUIRED)
add_executable(user user.cpp)
target_link_libraries(user PRIVATE tegula::tegula)
