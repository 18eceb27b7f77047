// The old contents of whatever a trial wrote, so that it can be undone and compared with another.
#pragma once

#include <cstring>
#include <map>
#include <vector>

namespace devshim {

class Journal {
 public:
  struct Span {
    char* address;
    size_t size;
    bool is_atomic;
  };

  void save(char* address, size_t size, bool is_atomic) {
    // If the address is bad, it shows here, and not when the store is undone.
    for (volatile char* byte : {address, address + size - 1}) *byte = *byte;
    spans_.push_back({address, size, is_atomic});
    bytes_.insert(bytes_.end(), address, address + size);
  }

  // The same places with their present contents. Restoring it redoes the stores.
  Journal snapshot() const {
    Journal now;
    for (const Span& span : spans_) now.save(span.address, span.size, span.is_atomic);
    return now;
  }

  // Calls `visit` with each span and its saved bytes, the latest first.
  template <class Visitor>
  void for_each(Visitor visit) const {
    const char* saved = bytes_.data() + bytes_.size();
    for (auto span = spans_.rbegin(); span != spans_.rend(); ++span) visit(*span, saved -= span->size);
  }

  void restore() const {
    for_each([](const Span& span, const char* saved) { memcpy(span.address, saved, span.size); });
  }

  // The bytes that now differ from what they were at first.
  std::map<char*, char> changes() const {
    std::map<char*, char> changed;
    for_each([&](const Span& span, const char* saved) {
      for (size_t at = 0; at < span.size; ++at) {
        char* const byte = span.address + at;
        *byte == saved[at] ? void(changed.erase(byte)) : void(changed[byte] = *byte);
      }
    });
    return changed;
  }

 private:
  std::vector<Span> spans_;
  std::vector<char> bytes_;
};

}  // namespace devshim
