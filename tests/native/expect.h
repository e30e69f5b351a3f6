#ifndef TESTS_NATIVE_EXPECT_H_
#define TESTS_NATIVE_EXPECT_H_

#include <cstdio>
#include <cstdlib>

#define EXPECT(condition)                                                \
  if (!(condition)) {                                                    \
    std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
    std::exit(1);                                                        \
  }

#endif  // TESTS_NATIVE_EXPECT_H_
