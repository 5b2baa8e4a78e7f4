#include "pellucid/ir/node_map.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "pellucid/ir/build.h"

namespace pellucid::ir {
namespace {

TEST(NodeMap, AgreesWithTheStandardMap) {
  NodeMap<int> ours;
  std::map<std::int64_t, int> theirs;
  std::mt19937 draw(std::seed_seq::result_type{1});  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int step = 0; step < 20000; ++step) {
    const std::int64_t key = static_cast<std::int64_t>(draw() % 3000);
    if (draw() % 3 == 0) {
      ASSERT_EQ(ours.erase(index(key)), theirs.erase(key));
    } else {
      ASSERT_EQ(ours.emplace(index(key), step).second, theirs.emplace(key, step).second);
      ASSERT_EQ(ours.at(index(key)), theirs.at(key));
    }
  }
  std::map<std::int64_t, int> listed;
  for (const auto& [key, value] : NodeMap<int>(ours)) listed.emplace(key.number(), value);
  EXPECT_EQ(listed, theirs);
  EXPECT_EQ(ours.size(), theirs.size());
  EXPECT_THROW((void)ours.at(index(-1)), std::out_of_range);
}

TEST(NodeMap, ListsEntriesInTheOrderOfInsertionAndNeverMovesThem) {
  NodeMap<int> map;
  const int* first = &map[index(1000)];
  for (int i = 1; i < 1000; ++i) map[index(1000 - i)] = i;
  EXPECT_EQ(first, &map.at(index(1000)));
  int expected = 0;
  for (const auto& [key, value] : map) EXPECT_EQ(value, expected++);
}

}  // namespace
}  // namespace pellucid::ir
