#include "import/zip.h"

#define ZLIB_CONST
#include <zlib.h>

#include <cstring>

#include "base/aligned.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "base/util.h"

namespace flyback::import {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4", kDirectoryEntry = "PK\1\2", kEnd = "PK\5\6",
                           kWideEnd = "PK\6\6", kWideLocator = "PK\6\7";
constexpr size_t kEndBytes = 22, kWideLocatorBytes = 20, kLongestComment = 0xffff;
/// A field with this value has its real one in the extra field with this tag.
constexpr uint64_t kSeeWide = 0xffffffff, kWideTag = 1;
/// Deflate cannot shrink data by more than this.
constexpr uint64_t kMaxCompression = 1040;
constexpr uint64_t kStepBytes = 16 << 20;

[[noreturn]] void damaged() { fail("it is truncated, or its directory is damaged"); }

/// Takes little-endian fields from the front.
struct Fields {
  std::string_view rest;

  std::string_view take(uint64_t bytes) {
    if (bytes > rest.size()) damaged();
    rest.remove_prefix(bytes);
    return {rest.data() - bytes, bytes};
  }
  uint64_t number(size_t bytes) {
    uint64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);
    return value;
  }
  /// Takes a record's signature, and then fields that do not matter.
  void open(std::string_view signature, size_t skipped) {
    if (take(signature.size()) != signature) damaged();
    take(skipped);
  }
};

Fields fields_at(std::string_view file, uint64_t offset) {
  if (offset > file.size()) damaged();
  return {file.substr(offset)};
}

std::string_view find_directory(std::string_view file) {
  const size_t tail = file.size() - std::min(file.size(), kEndBytes + kLongestComment);
  size_t end = file.substr(tail).rfind(kEnd);
  if (end == std::string_view::npos) damaged();
  Fields record = fields_at(file, end += tail);
  record.open(kEnd, 6);
  uint64_t count = record.number(2), bytes = record.number(4), offset = record.number(4);
  record.take(record.number(2));
  if (end >= kWideLocatorBytes && file.substr(end - kWideLocatorBytes).starts_with(kWideLocator)) {
    end = fields_at(file, end - kWideLocatorBytes + 8).number(8);
    record = fields_at(file, end);
    record.open(kWideEnd, 28);
    count = record.number(8), bytes = record.number(8), offset = record.number(8);
  }
  // The last end record of a truncated archive may be that of another archive inside it.
  if (offset > end || end - offset != bytes) damaged();
  if (count > limits::kArchiveEntries)
    fail("it has more entries than the limit of {}", limits::kArchiveEntries);
  return file.substr(offset, bytes);
}

/// Empty if there is none.
Fields wide_fields(Fields extra) {
  while (extra.rest.size() >= 4) {
    const uint64_t tag = extra.number(2);
    const std::string_view content = extra.take(extra.number(2));
    if (tag == kWideTag) return {content};
  }
  return {};
}

bool inflate_into(const Bytes& packed, std::string_view to) {
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  for (int status = Z_OK; status == Z_OK && stream.total_out < to.size();) {
    const Bytes step = packed.slice(stream.total_in, kStepBytes);
    stream.next_in = reinterpret_cast<const Bytef*>(step.view.data());
    stream.avail_in = step.view.size();
    stream.next_out = reinterpret_cast<Bytef*>(const_cast<char*>(to.data())) + stream.total_out;
    stream.avail_out = std::min<uint64_t>(to.size() - stream.total_out, kStepBytes);
    status = inflate(&stream, Z_NO_FLUSH);
    release_pages(step);
  }
  inflateEnd(&stream);
  return stream.total_out == to.size();
}

}  // namespace

Zip::Zip(Bytes file) : file_(std::move(file)) {
  if (file_.view.empty()) fail("it is empty");
  if (!file_.view.starts_with("PK")) fail("it is not a zip archive");
  for (Fields directory{find_directory(file_.view)}; !directory.rest.empty();) {
    directory.open(kDirectoryEntry, 4);
    Entry entry{.flags = directory.number(2), .method = directory.number(2)};
    directory.take(4);
    for (uint64_t* field : {&entry.checksum, &entry.packed_size, &entry.size})
      *field = directory.number(4);
    const uint64_t name_bytes = directory.number(2), extra_bytes = directory.number(2),
                   comment_bytes = directory.number(2);
    directory.take(8);
    entry.header_offset = directory.number(4);
    const std::string name(directory.take(name_bytes));
    Fields wide = wide_fields({directory.take(extra_bytes)});
    for (uint64_t* field : {&entry.size, &entry.packed_size, &entry.header_offset}) {
      if (*field == kSeeWide) *field = wide.number(8);
    }
    directory.take(comment_bytes);
    entries_[name] = entry;
    if (entries_.size() > limits::kArchiveEntries) damaged();
  }
}

std::vector<std::string> Zip::names() const {
  return mapped(entries_, [](const auto& named) { return named.first; });
}

const Zip::Entry& Zip::entry(const std::string& name) const {
  if (!has(name)) fail("it has no entry {}", name);
  return entries_.at(name);
}

Bytes Zip::read(const std::string& name, uint64_t wanted) {
  const auto& [flags, method, checksum, packed_size, size, header_offset] = entry(name);
  if ((flags & 1) != 0) fail("its entry {} is encrypted", name);
  const bool is_stored = method == 0;
  if (!is_stored && method != Z_DEFLATED)
    fail("its entry {} is compressed, but not by deflate", name);
  Fields header = fields_at(file_.view, header_offset);
  header.open(kLocalHeader, 22);
  const uint64_t name_bytes = header.number(2), extra_bytes = header.number(2);
  header.take(name_bytes + extra_bytes);
  const Bytes packed{header.take(packed_size), file_.owner};
  if (is_stored ? size != packed_size : size > packed_size * kMaxCompression)
    fail("its entry {} is damaged", name);

  Bytes content = is_stored ? packed : Bytes::zeros(std::min(size, wanted));
  if (!is_stored && !inflate_into(packed, content.view)) fail("its entry {} is damaged", name);
  // PyTorch can be told to write no checksums.
  if (checksum != 0 && content.view.size() == size) to_check_.emplace_back(name, content);
  return aligned(content.slice(0, wanted));
}

void Zip::check_all_read() const {
  parallel_for(to_check_.size(), [&](size_t index) {
    const auto& [name, content] = to_check_[index];
    uLong found = 0;
    for (size_t at = 0; at < content.view.size(); at += kStepBytes) {
      const Bytes step = content.slice(at, kStepBytes);
      found = crc32_z(found, reinterpret_cast<const Bytef*>(step.view.data()), step.view.size());
      release_pages(step);
    }
    if (found != entry(name).checksum) fail("its entry {} is damaged", name);
  });
}

}  // namespace flyback::import
