// One line of an SLF file, as its name=value fields.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace torchext::io {

struct SlfField {
  // Empty for a word that has no `=`.
  std::string_view name;
  // Without quotes and escapes.
  std::string_view value;
};

class SlfFields {
 public:
  // The views last until the next call, and no longer than `line`.
  const std::vector<SlfField>& split(std::string_view line);

 private:
  std::string_view take_value(std::string_view& rest);
  std::string_view unescape(std::string_view text);

  std::vector<SlfField> fields_;
  std::string unescaped_;
};

}  // namespace torchext::io
