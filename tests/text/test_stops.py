import random

from octavo.text.stops import StopScanner


def test_only_a_possible_start_of_a_stop_is_held_back():
    scanner = StopScanner(["</end>"])
    assert [scanner.add(piece) for piece in ["a <", "/", "b> <", "/en"]] == ["a ", "", "</b> ", ""]
    assert (scanner.stopped_by, scanner.finish()) == (None, "</en")


def test_random_streams_agree_with_a_search_of_the_whole_text():
    generator = random.Random(0)

    def word(low, high):
        return "".join(generator.choices("abc", k=generator.randint(low, high)))

    stopped = 0
    for _ in range(3000):
        stops, pieces = [word(1, 6) for _ in range(3)], [word(0, 3) for _ in range(8)]
        protected = generator.randint(0, 4)
        scanner, seen, streamed = StopScanner(stops), "", ""
        for index, piece in enumerate(pieces):
            streamed += scanner.add(piece, may_stop=index >= protected)
            old, seen = len(seen), seen + piece
            hits = [(i, s) for s in stops for i in range(len(seen)) if seen.startswith(s, i) and i + len(s) > old]
            if hits and index >= protected:
                assert (streamed, scanner.stopped_by) == (seen[: min(hits)[0]], min(hits)[1])
                stopped += 1
                break
            assert scanner.stopped_by is None
        else:
            assert streamed + scanner.finish() == seen
    assert 500 < stopped < 2900
