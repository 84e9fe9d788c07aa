// Changes JSON one value at a time, since a changed byte would seldom get past the JSON library.
#include <array>
#include <nlohmann/json.hpp>
#include <random>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace {

using nlohmann::json;

struct Place {
  json* value;
  json* parent;
  std::string key;  ///< Its own, or that of the list that holds it.
};

void gather(json& parent, const std::string& key, std::vector<Place>& places) {
  if (!parent.is_structured()) return;
  for (auto child = parent.begin(); child != parent.end(); ++child) {
    const std::string own = parent.is_object() ? child.key() : key;
    places.push_back({&*child, &parent, own});
    gather(*child, own, places);
  }
}

void mutate(json& root, std::mt19937& random) {
  std::vector<Place> places;
  gather(root, "", places);
  if (places.empty()) return;
  const auto pick = [&](const auto& items) { return items[random() % items.size()]; };
  const auto [value, parent, key] = pick(places);
  const unsigned choice = random() % 8;
  if (value->is_number() && (choice == 5 || (value->is_number_float() && choice < 5))) {
    *value = pick(std::to_array<json>({0.0, 0.5, -1.5, 1e-300, 1e19, 1e300, -1e300, UINT64_MAX}));
  } else if (value->is_number() && choice < 5) {
    *value = pick(std::to_array<int64_t>(
        {0, 1, 2, 3, 7, 64, -1, -2, -9, INT32_MAX, INT32_MIN, 1LL << 40, INT64_MAX, INT64_MIN}));
  } else if (value->is_string() && choice < 3) {
    auto& word = value->get_ref<std::string&>();
    const size_t size = word.size();
    word.resize(size + 16);
    word.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(word.data()), size, word.size()));
  } else if (value->contains("sizes") && value->contains("strides") && choice < 6) {
    for (json* list : {&(*value)["sizes"], &(*value)["strides"]}) {  // Another rank.
      if (!list->is_array()) continue;
      list->empty() || choice == 0 ? list->push_back({{"as_int", 2}}) : list->erase(0);
    }
  } else if (value->is_boolean() && choice < 6) {
    *value = !value->get<bool>();
  } else if (choice == 0) {
    parent->is_object() ? void(parent->erase(key)) : parent->erase(value - &parent->front());
  } else if (choice == 1 && parent->is_array()) {
    parent->push_back(json(*value));
  } else {
    if (choice < 7) std::erase_if(places, [&](const Place& other) { return other.key != key; });
    *value = json(*pick(places).value);
  }
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::mt19937 random(seed);
  json root = json::parse(data, data + size, nullptr, false);
  if (root.is_discarded() || random() % 16 == 0) return LLVMFuzzerMutate(data, size, most);
  mutate(root, random);
  const std::string written = root.dump(-1, ' ', false, json::error_handler_t::replace);
  return written.size() > most ? size : written.copy(reinterpret_cast<char*>(data), most);
}
