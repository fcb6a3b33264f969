// Records as files, and what they do to the choice of a kernel.

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "core/common.h"
#include "core/table.h"
#include "support.h"

namespace wootz::test {
namespace {

namespace fs = std::filesystem;

const Record kRecord{{{"good", true}, {"bad", false}}, {{"linear/16/8", {"sm90a_linear", 17}}, {"moe/1", {"other"}}}};

class RecordFile : public testing::Test {
 protected:
  ~RecordFile() override { fs::remove_all(folder); }

  std::string text() const { return concat(std::ifstream(path).rdbuf()); }

  /// What reading a file with this text says, having found nothing.
  std::string warning_of(const std::string& text, const DeviceInfo& reader) const {
    std::ofstream(path) << text;
    testing::internal::CaptureStderr();
    EXPECT_EQ(read_record(path, reader), Record{});
    return testing::internal::GetCapturedStderr();
  }

  const fs::path folder = fs::temp_directory_path() / concat("wootz-test-", getpid());
  const std::string path = folder / "new folder" / "record";
  const DeviceInfo device = card(120, 170, 99, "sm_120f");
};

TEST_F(RecordFile, ComesBackAsItWasWritten) {
  EXPECT_EQ(read_record(path, device), Record{});
  write_record(path, device, {});
  write_record(path, device, kRecord);
  EXPECT_EQ(read_record(path, device), kRecord);
  EXPECT_EQ(std::distance(fs::directory_iterator(fs::path(path).parent_path()), {}), 1);

  std::string windows = "\xEF\xBB\xBF";
  for (const char letter : text()) windows += letter == '\n' ? "\r\n" : std::string(1, letter);
  std::ofstream(path) << windows;
  EXPECT_EQ(read_record(path, device), kRecord);
}

TEST_F(RecordFile, AnyDamageIsNoticed) {
  write_record(path, device, kRecord);
  const std::string whole = text(), warning = concat("wootz: ignoring ", path, ": ");
  for (size_t at = 0; at + 1 < whole.size(); ++at) {
    std::string changed = whole;
    changed[at] ^= 0x40;
    EXPECT_TRUE(warning_of(changed, device).starts_with(warning)) << changed;
    EXPECT_TRUE(warning_of(whole.substr(0, at), device).starts_with(warning)) << at;
  }
  testing::internal::CaptureStderr();
  EXPECT_EQ(read_record(folder, device), Record{});
  EXPECT_NE(testing::internal::GetCapturedStderr(), "");
}

TEST_F(RecordFile, AForeignOneIsIgnored) {
  write_record(path, device, kRecord);
  EXPECT_TRUE(
      warning_of(text(), card(120, 84, 99, "sm_120f")).ends_with("for card sm_120-170, and this is sm_120-84\n"));
  EXPECT_TRUE(warning_of("wootz-record 2\nend", device).ends_with("its format is 2, and this build reads 1\n"));
  const char* older =
      "wootz-record 1\ncard sm_120-170\nbuild 0123456789abcdef\npassed good\nend 12882613683313302318\n";
  EXPECT_TRUE(
      warning_of(older, device).ends_with(concat("for build 0123456789abcdef, and this is ", build_id(), '\n')));
}

TEST_F(RecordFile, AFailedWriteLosesNothing) {
  write_record(path, device, kRecord);
  EXPECT_EQ(error_of([&] {
              write_record(path, device, {{{"two words", true}}});
            }),
            "write_record: a name is 'two words', expected one word");
  EXPECT_TRUE(error_of([&] { write_record(path + "/below", device, {}); }).starts_with("cannot write"));
  EXPECT_TRUE(error_of([&] { write_record(fs::path(path).parent_path(), device, {}); }).starts_with("cannot write"));
  EXPECT_EQ(read_record(path, device), kRecord);
  EXPECT_EQ(std::distance(fs::recursive_directory_iterator(folder), {}), 2);
}

void nothing(Context&, const int&) {}

const Table<int> kTable("recorded",
                        {{"novel", feature::cpu, nothing, nullptr, "any", kVaries | kUnproven},
                         {"even", feature::cpu, nothing, [](const int& n) { return n % 2 == 0; }, "even numbers", 0, 0,
                          nullptr,
                          [](const int&, const DeviceInfo&) {
                            return std::vector<int64_t>{7, 3};
                          }},
                         {"last", feature::cpu, nothing}},
                        [](const int& n) { return name_problem("recorded", {n / 10}); });

std::string chosen(int number, const Record& record, bool batch_invariant = false) {
  const Context context(Device::cpu(), nullptr, {.batch_invariant = batch_invariant, .record = &record});
  return kTable.choose(number, context.info()).name;
}

TEST(Verdicts, AnUnprovenKernelWaitsForItsCheck) {
  EXPECT_STREQ(kTable.choose(2, DeviceInfo{}).name, "even");
  EXPECT_EQ(chosen(2, {}), "even");
  EXPECT_EQ(chosen(2, {{{"novel", false}}}), "even");
  EXPECT_EQ(chosen(2, {{{"novel", true}}}), "novel");
  EXPECT_STREQ(kTable.choose(2, DeviceInfo{}, "novel").name, "novel") << "which is how it is checked";
}

TEST(Verdicts, AKernelThatFailedIsOff) {
  EXPECT_EQ(chosen(2, {{{"even", false}}}), "last");
  EXPECT_EQ(error_of([] {
              chosen(3, {{{"last", false}}});
            }),
            "recorded: the call needs the kernel last, which is off until it passes `wootz check` on this device");
  EXPECT_TRUE(error_of([] {
                chosen(2, {{{"even", false}}}, true);
              }).starts_with("recorded: the call needs the kernel even"));
}

TEST(Choices, HoldOnlyWhereTheyMay) {
  const Record record{
      {}, {{"recorded/0", {"last"}}, {"recorded/1", {"even"}}, {"recorded/2", {"novel"}}, {"recorded/3", {"gone"}}}};
  EXPECT_EQ(chosen(2, record), "last");
  EXPECT_EQ(chosen(2, record, true), "even");
  EXPECT_EQ(chosen(11, record), "last");
  for (const int number : {22, 32, 42}) EXPECT_EQ(chosen(number, record), "even");
}

TEST(Choices, AnObserverLearnsTheCandidates) {
  static Call seen;
  Context context(Device::cpu(), nullptr, {.kernel = "last", .observe = [](const Call& call) { seen = call; }});
  kTable.run(context, 52);
  EXPECT_EQ(concat(seen.op, ' ', seen.kernel, ' ', seen.problem), "recorded last recorded/5");
  EXPECT_EQ(seen.candidates, (std::vector<Choice>{{"even", 7}, {"even", 3}, {"last"}}));
}

}  // namespace
}  // namespace wootz::test
