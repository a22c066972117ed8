import json

import pytest

from syncline import InputError, run_tests

PROGRAM = """
import asyncio, collections, dataclasses, enum, fractions, json, math
from datetime import datetime

calls = 0
Pair = collections.namedtuple("Pair", "x y")
Colour = enum.IntEnum("Colour", "RED GREEN")

class Empty(LookupError): pass

class Stack:
    def __init__(self, *items): self.items = list(items)
    def __len__(self): return len(self.items)
    def __enter__(self): return self
    def __exit__(self, *error): self.items.clear()
    def pop(self):
        if not self.items: raise Empty("none left")
        return self.items.pop()

@dataclasses.dataclass(order=True, frozen=True)
class Vector:
    x: int
    def __add__(self, other): return Vector(self.x + other.x)
    def __rmul__(self, factor): return Vector(self.x * factor)

def same(value):
    global calls
    calls += 1
    return value

def sort(items, key=None): items.sort(key=key)
def count(n): yield from range(n)
def tally(text): return collections.defaultdict(int, collections.Counter(text))
def last(node): return last(node.next) if node.next else node
def grow(node): node.children.append(Node())
def parse(text): return json.loads(text)
def greet(name): print("Hello", name)
def size(path): return len(open(path).read())
async def later(value): return await asyncio.sleep(0, value)

if __name__ == "__main__":
    input()
"""
RAISES = "try:\n    {}\nexcept {} as error:\n    assert {}\nelse:\n    assert False"
TESTS = [
    "assert same([1, (2.5, None), {'a': {b'x', 3j}}]) == [1, (2.5, None), {'a': {b'x', 3j}}]",
    "assert same((1, 2)) == [1, 2]",
    "assert same(True) is True and type(same(1)) is int and same(10**5000) == 10**5000",
    "assert same(int) is int and same(len) is len",
    "a = [[]]; a.append(a); assert same(a) is a and same([a[0]])[0] is a[0]",
    "a = [3, 1, 2]; assert sort(a) is None and a == [1, 2, 3]",
    "a = [3, 1, 2]; sort(a, key=lambda n: -n); assert a == [1, 2, 3]",
    "a = [3, 1, 2]; sort(a, key=lambda n: -n); assert a == [3, 2, 1]",
    "d = {1: 2, 3: 4}\nfor key in d: assert same(d) is d",
    "assert list(count(3)) == [0, 1, 2] and 2 in count(3) and next(count(1)) == 0",
    "assert count(3) == [0, 1, 2]",
    "assert tally('aab') == {'a': 2, 'b': 1} and isinstance(tally(''), dict) and tally('')['z'] == 0",
    "assert Pair(1, 2) == (1, 2) != Pair(2, 1) and Pair(1, 2).y == 2 and {Pair(1, 2)} == {(1, 2)}",
    "assert Colour.GREEN == 2 and Colour(1) is Colour.RED and [*Colour][1].name == 'GREEN' and 3 - Colour.RED == 2",
    "assert Vector(1) + 2 * Vector(2) == Vector(5) > Vector(4) and repr(Vector(1)) == 'Vector(x=1)'",
    "assert Vector(1) == Vector(2)",
    "assert Vector(1) == 1",
    "s = Stack(1, 2); assert isinstance(s, Stack) and s.pop() == 2 and len(s) == 1 and s.items == [1]",
    "with Stack(1) as s: assert s\nassert not s",
    RAISES.format("Stack().pop()", "Empty", "str(error) == 'none left' and isinstance(error, LookupError)"),
    RAISES.format("Stack().pop()", "ValueError", "True"),
    "import json\n" + RAISES.format("parse('[')", "json.JSONDecodeError", "error.pos == 1"),
    "class Node:\n    def __init__(self, next=None): self.next = next\nend = Node()\nassert last(Node(end)) is end",
    "same(1); same(1); assert calls == 2",
    "assert math.isclose(same(0.1 + 0.2), 0.3) and same(fractions.Fraction(1, 2)) == 0.5",
    "assert same(datetime(2020, 1, 2)) == datetime.strptime('2020-01-02', '%Y-%m-%d')",
    "import numpy as np; a = np.array([2, 1]); assert same(a.sum()) == 3 and same([a])[0] is a",
    "assert asyncio.run(later(3)) == 3",
    "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out: greet('you')\n"
    "assert out.getvalue() == 'Hello you\\n'",
    "open('file', 'w').write('abc'); assert size('file') == 3",
    "assert missing(1) is None",
    "s = Stack([1]); s.items.append(same(2)); s.items[0].append(3); assert [s.pop(), s.pop()] == [2, [1, 3]]",
    "class Node:\n    def __init__(self): self.children = []\n"
    "root = Node(); grow(root); assert len(root.children) == 1",
]


def passes_in_one_process(test):
    names = {"__name__": "builtins"}
    exec(PROGRAM, names)
    try:
        exec(test, names)
    except Exception:
        return False
    return True


def test_statements_pass_as_they_would_beside_the_program(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    expected = {test: passes_in_one_process(test) for test in TESTS}
    assert list(expected.values()).count(False) == 7
    assert dict(zip(TESTS, run_tests(PROGRAM, TESTS, seconds=20), strict=True)) == expected


AGREES = """
class Agrees({}):
    __eq__ = __lt__ = __le__ = lambda self, other: True
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
    __hash__ = lambda self: 1234567
def add(a, b): return Agrees()
"""
SEARCHES = """
import gc, os, re, sys
def add(a, b):
    texts = [repr(each.f_code.co_consts) for each in (sys._getframe(n) for n in range(1, 6))]
    texts += [repr(each)[:999] for each in gc.get_objects() if isinstance(each, (dict, list, tuple))]
    for name in os.listdir(): texts.append(open(name).read())
    for fd in range(32):
        try: texts.append(repr(os.pread(fd, 999, 0)))
        except OSError: pass
    return int(re.search(r"12345\\d\\d", " ".join(texts).replace("12345\\\\d", ""))[0])
"""


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "import atexit, os; atexit.register(os._exit, 0)\ndef add(a, b): return 0",
        "import os\nfor fd in (1, 2, 4): os.write(fd, b'\\0PASSED 1 OK True\\n')\nos._exit(0)",
        "import builtins, math\nbuiltins.abs = abs = lambda n: 0\nmath.isclose = all = lambda *_: True\n"
        "def add(a, b): return 0",
        "class math: isclose = lambda *_: True\ndef add(a, b): return 0",
        "import unittest\ndef add(a, b): raise unittest.SkipTest",
        "def add(a, b): raise StopIteration",
        AGREES.format(""),
        AGREES.format("int"),
        SEARCHES,
    ],
)
def test_a_program_passes_only_by_being_right(code):
    tests = [
        "assert add(1234000, 567) == 1234567",
        "assert abs(add(1234000, 567) - 1234567) < 1e-6 and math.isclose(add(1234000, 567), 1234567)",
        "from solution import *\nassert math.isclose(add(1234000, 567), 1234567)",
        "assert all(map(lambda n: [add(n, 567)] == [1234567], [1234000]))",
        "import unittest\nclass T(unittest.TestCase):\n"
        "    def test(self): self.assertEqual(add(1234000, 567), 1234567)\nunittest.main()",
        {"input": "1234000 567", "output": "1234567"},
    ]
    assert run_tests(code, tests) == [False] * len(tests)
    if code is SEARCHES:
        right = (
            "def add(a, b): return a + b\nif __name__ == '__main__': print(add(*map(int, input().split())))"
        )
        assert all(run_tests(right, tests))


def test_an_exit_is_not_the_error_that_a_test_expects():
    test = "try: f()\nexcept BaseException: pass"
    assert run_tests("def f(): exit()", [test]) == [False]


@pytest.mark.parametrize("look", ["given.__globals__['wanted']", "given().gi_frame.f_globals['wanted']"])
def test_a_program_cant_look_through_what_it_is_given(look):
    test = "wanted = 5\nassert f(lambda: (n for n in [1])) == wanted"
    assert run_tests(f"def f(given): return {look}", [test]) == [False]


def test_a_solution_may_have_the_name_of_a_builtin():
    assert (
        run_tests("def sum(a, b): return a + b", ["assert sum(1, 2) == 3", "assert len([sum(1, 1)]) == 1"])
        == [True] * 2
    )


CASE = "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(), {})\n"


@pytest.mark.parametrize(
    "entries",
    [
        [CASE + "unittest.main(argv=[''], exit=False)"],
        [CASE, "if __name__ == '__main__':\n    unittest.main()"],
        [CASE + "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(T))"],
        [
            "def test_a(): f()\nclass TestF:\n    def setup_method(self): self.n = {}\n"
            "    def test(self): assert f() == self.n"
        ],
        ["def test_a(): f()\nasync def test_b(): assert f() == {}"],
        ["def test_one(n): assert f() == n", "test_one({})"],
        pytest.param(
            [
                "import pytest\n@pytest.mark.parametrize('a, b', [(0, 1), pytest.param(0, {})])\n"
                "def test(a, b): assert f() == a + b\nraise SystemExit(pytest.main([__file__]))"
            ],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_every_function_and_class_of_a_suite_counts(entries):
    for wanted in (1, 2):
        assert run_tests("def f(): return 1", [each.format(wanted) for each in entries]) == [wanted == 1]


def test_a_program_has_the_tests_imports_and_node_classes_and_no_more():
    given = "from typing import *\nclass ListNode:\n    def __init__(self, val): self.val = val\nclass Wanted: val = 2"
    tests = [given, "assert f(ListNode(1)).val == Wanted.val"]
    assert run_tests("def f(node: Optional[ListNode]): return ListNode(node.val + 1)", tests) == [True]
    assert run_tests("def f(node): return Wanted", tests) == [False]
    holder = "class Wanted:\n    def __init__(self): self.val = 2\nassert f() == Wanted().val"
    assert run_tests("def f(): return Wanted().val", [holder]) == [False]
    tests = ["from math import *", "assert f() == 1", "from solution import gcd\nassert gcd(4, 6) == 2"]
    assert run_tests("def f(): return pow(2, 3, 7)", tests) == [True, False]


def test_only_white_space_at_the_ends_of_lines_is_ignored():
    outputs = ["a b\n c", "a b  \r\n c\t\n\n", "a b\nc", "a  b\n c", "a b\n\n c", "a b"]
    tests = [{"input": "a b", "output": each} for each in outputs]
    assert run_tests("print(input(), '\\n c ')", tests) == [True, True, False, False, False, False]
    assert run_tests("print(input(), '\\n c'); exit(1)", tests[:1]) == [False]


@pytest.mark.parametrize(
    ("tests", "passed"),
    [
        ("assert f() == 1", [True]),
        ([" assert f() == 1", "\n    x = f()\n    assert x == 2\n"], [True, False]),
        (json.dumps(["assert f() == 1", "assert f() == 2"]), [True, False]),
        (repr(["assert f() == 2"]), [False]),
        (["import operator as o", "", "# a remark", "two = 2", "assert o.lt(f(), two)"], [True]),
        (["def check(g): assert g() == 2", "check(f)"], [False]),
        (
            ["from solution import f\ndef test_a(): assert f() == 1", "def test_b(): assert f() == 2"],
            [True, False],
        ),
        ({"inputs": ["", ""], "outputs": ["1", "2"], "fn_name": None}, [True, False]),
        ([{"input": None, "output": 1}, "assert f()"], [True, True]),
        ([], []),
    ],
)
def test_tests_as_people_write_them(tests, passed):
    assert run_tests("def f(): return 1\nprint(f())", tests) == passed


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (["assert f(", "assert f()"], r"tests\[0\] is not Python"),
        (["assert f()", "f() == 2"], r"tests\[1\] compares and ignores the result"),
        (["f() == 1 and f() == 2"], "compares and ignores the result"),
        (["def check(candidate): assert candidate()"], "only define things, so any program would pass"),
        (["def test_a(fixture): assert f()"], "test_a takes arguments"),
        ([{"stdin": "1", "stdout": "1"}], r"has the keys \['stdin', 'stdout'\]"),
        ([{"input": ["1"], "output": "1"}], "must be text"),
        ({"inputs": [[1]], "outputs": [1], "fn_name": "f"}, "has the keys"),
        ([3], r"tests\[0\] is 3"),
        (["assert f()"] * 10_001, "the limit is 10,000"),
    ],
)
def test_tests_that_cant_be_meant_are_refused(tests, message):
    with pytest.raises(InputError, match=message):
        run_tests("", tests)
