#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/thread.h"
#include "device/support.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/files.h"
#include "pellucid/base/switches.h"
#include "pellucid/base/threads.h"

namespace pellucid::testing {
namespace {

std::optional<Switch> listed(const std::string& name) {
  const std::vector<Switch> all = configuration();
  const auto found = std::ranges::find(all, name, &Switch::name);
  return found == all.end() ? std::nullopt : std::optional(*found);
}

TEST(Switches, AreListedOnceReadAndTellUnsetFromEmpty) {
  const ScopedSwitch empty("TEST_EMPTY", "");
  EXPECT_FALSE(listed("TEST_EMPTY"));
  EXPECT_EQ(read_switch("TEST_EMPTY"), "");
  EXPECT_EQ(read_switch("TEST_UNSET"), std::nullopt);
  EXPECT_EQ(listed("TEST_EMPTY"), (Switch{"TEST_EMPTY", "", true}));
  EXPECT_EQ(listed("TEST_UNSET"), (Switch{"TEST_UNSET", "", false}));
}

TEST(Switches, HideASecret) {
  const ScopedSwitch token("TEST_TOKEN", "open sesame");
  EXPECT_EQ(secret_switch("TEST_TOKEN"), "open sesame");
  EXPECT_EQ(listed("TEST_TOKEN"), (Switch{"TEST_TOKEN", "(hidden)", true}));
}

TEST(Switches, NameThemselvesWhenMalformed) {
  for (const char* value : {"4x", "0", "9", " 4", "99999999999999999999"}) {
    const ScopedSwitch bad("TEST_BAD", value);
    EXPECT_TRUE(has(message_of<ValueError>([] { integer_switch("TEST_BAD", 1, 8); }), "TEST_BAD=")) << value;
  }
  const ScopedSwitch flag("TEST_FLAG", "maybe");
  EXPECT_TRUE(has(message_of<ValueError>([] { flag_switch("TEST_FLAG"); }), "TEST_FLAG=maybe"));
  const ScopedSwitch on("TEST_ON", "Yes");
  EXPECT_TRUE(flag_switch("TEST_ON"));
}

TEST(Decisions, TheWindowDropsItsOldestAndCountsThemAll) {
  publish({.site = "before"});
  record_decisions(3);
  for (int i = 0; i < 5; ++i) publish({.site = std::to_string(i)});
  const std::vector<Decision> window = decisions();
  ASSERT_EQ(window.size(), 3);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(window[i].site, std::to_string(i + 2));
    EXPECT_EQ(window[i].sequence, window[0].sequence + i);
  }
  EXPECT_EQ(decisions_published(), 5);

  const Decision full{"tile", "matmul", "64x64", "", "a reason that is longer than the rest", 7, 5, "k0", true};
  publish(full);
  EXPECT_EQ(describe(decisions().back()), describe(full));

  record_decisions();
  EXPECT_TRUE(decisions().empty());
  stop_recording_decisions();
  publish({.site = "after"});
  EXPECT_TRUE(decisions().empty());
  EXPECT_THROW(record_decisions(0), ValueError);
}

TEST(Decisions, NoneIsLostBetweenThreads) {
  record_decisions(16);
  run_in_parallel(8, 8, [](std::size_t) {
    for (int i = 0; i < 1000; ++i) publish({.site = "a name that is too long for a short string"});
  });
  EXPECT_EQ(decisions_published(), 8000);
  EXPECT_TRUE(std::ranges::is_sorted(decisions(), {}, &Decision::sequence));
  stop_recording_decisions();
}

TEST(Decisions, TheLogShowsEveryFactWithNobodyRecording) {
  // This style starts the program afresh, so the switch is read again.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const ScopedSwitch log("PELLUCID_LOG", "1");
  const Decision decision{"tile", "matmul", "64x64", "128x128", "it fits", 7, 5, "k0", true};
  EXPECT_EXIT((publish(decision), _exit(0)), ::testing::ExitedWithCode(0),
              "#1 slow path, tile of matmul in k0: 64x64 instead of 128x128, because it fits; required 7; available 5");
}

TEST(Threads, TheTightestCgroupQuotaCounts) {
  const posix::TemporaryFolder root;
  const std::string group = root.path() + "/cpu,cpuacct";
  ASSERT_EQ(mkdir(group.c_str(), 0700), 0);
  posix::write_new_file(root.path() + "/cpu.max", "350000 100000\n");
  posix::write_new_file(group + "/cpu.max", "max 100000\n");
  posix::write_new_file(group + "/cpu.cfs_quota_us", "50000\n");
  posix::write_new_file(group + "/cpu.cfs_period_us", "100000\n");

  EXPECT_EQ(cgroup_processors("0::/cpu,cpuacct\n", root.path()), 3);
  EXPECT_EQ(cgroup_processors("3:memory:/\n2:cpu,cpuacct:/docker/1f\n", root.path()), 1);
  EXPECT_EQ(cgroup_processors("0::/\n", group), std::nullopt);
  for (const std::string& name : posix::list_folder(group)) std::remove((group + "/" + name).c_str());
  std::remove(group.c_str());
}

TEST(Threads, AParallelRunFinishesEveryJobAndRethrowsTheFirstFailure) {
  std::vector<int> runs(20);
  const auto work = [&](std::size_t i) {
    ++runs[i];
    if (i % 7 == 6) throw ValueError(std::to_string(i));
  };
  EXPECT_EQ(message_of<ValueError>([&] { run_in_parallel(runs.size(), 4, work); }), "6");
  EXPECT_EQ(runs, std::vector<int>(20, 1));
}

TEST(Files, AWriteThatRunsOutOfRoomLeavesTheOldText) {
  const posix::TemporaryFolder folder;
  const std::string path = folder.path() + "/report";
  write_text(path, "old");
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small{4096, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string message = message_of<FileError>([&] { write_text(path, std::string(8192, 'x'), "the report"); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(message, "cannot write the report to " + path + ": File too large");
  EXPECT_EQ(posix::read_file(path), "old");
  EXPECT_EQ(posix::list_folder(folder.path()), std::vector<std::string>{"report"});
}

TEST(Files, TextGoesThroughLinksAlsoToAFileThatIsNotThereYet) {
  const posix::TemporaryFolder folder;
  const std::string first = folder.path() + "/first";
  const std::string second = folder.path() + "/second";
  ASSERT_EQ(symlink(second.c_str(), first.c_str()), 0);
  ASSERT_EQ(symlink("file", second.c_str()), 0);
  check_can_write(first);
  EXPECT_EQ(posix::list_folder(folder.path()).size(), 2);
  for (const char* text : {"a longer text", "short"}) {
    write_text(first, text);
    EXPECT_EQ(posix::read_file(folder.path() + "/file"), text);
  }
}

TEST(Files, APipeAndAnOpenDescriptorAreWrittenInPlace) {
  const posix::TemporaryFolder folder;
  const std::string pipe = folder.path() + "/pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  check_can_write(pipe);
  const posix::Descriptor reader(open(pipe.c_str(), O_RDONLY | O_NONBLOCK));
  write_text(pipe, "abc");
  std::string text(3, ' ');
  EXPECT_EQ(read(reader.get(), text.data(), text.size()), 3);
  EXPECT_EQ(text, "abc");

  const posix::Descriptor redirected(open((folder.path() + "/file").c_str(), O_RDWR | O_CREAT, 0600));
  write_text("/dev/fd/" + std::to_string(redirected.get()), "def");
  EXPECT_EQ(posix::read_all(redirected), "def");
}

TEST(Files, APathThatCannotBeWrittenIsRefusedByBoth) {
  const posix::TemporaryFolder folder;
  ASSERT_EQ(symlink("loop", (folder.path() + "/loop").c_str()), 0);
  for (const std::string& path : {folder.path(), folder.path() + "/loop", folder.path() + "/missing/file",
                                  folder.path() + std::string("/a\0b", 4), std::string()}) {
    EXPECT_THROW(check_can_write(path), FileError) << path;
    EXPECT_THROW(write_text(path, "text"), FileError) << path;
  }
  EXPECT_EQ(posix::list_folder(folder.path()), std::vector<std::string>{"loop"});
}

}  // namespace
}  // namespace pellucid::testing
