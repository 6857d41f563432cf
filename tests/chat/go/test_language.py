"""The template language, apart from what Ollama adds to it."""

import re
from datetime import date, timedelta

import pytest

from puna.chat.go import values
from puna.chat.go.template import GoTemplate
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message

CHAT = Conversation((Message("system", "S"), Message("user", "U"), Message("assistant", "A")))


def render(source):
    return GoTemplate(source + "{{ if .Messages }}{{ end }}").render(CHAT)


def table(rows):
    return pytest.mark.parametrize(("source", "expected"), rows.values(), ids=rows)


@table(
    {
        "trim markers remove space": ("a \n{{- 1 -}}\t b {{-2}}", "a1b -2"),
        "trim markers spare a no-break space": ("a\xa0{{- 1 }}", "a\xa01"),
        "comments may hold anything": ("a {{- /* }} {{ x\n */ -}} b", "ab"),
        "strings have escapes": (r'{{ "\t\"\u00e9\x41\101}}" }}', '\t"éAA}}'),
        "raw strings have none": ("{{ `\\n\n` }}", "\\n\n"),
        "characters are numbers": (r"{{ 'é' }} {{ '\n' }} {{ '\xff' }}", "233 10 255"),
        "integers have bases": ("{{ print 0x1E 017 0o17 0b11 1_000 -0 }}", "30 15 15 3 1000 0"),
        "floats are short": ("{{ print 1.0 .5 1e6 1e-5 0x1p-2 }}", "1 0.5 1e+06 1e-05 0.25"),
        "numbers may be complex": ("{{ 1+2i }}", "(1+2i)"),
        "else if picks one": ("{{ if 0 }}a{{ else if 1 }}b{{ else }}c{{ end }}", "b"),
        "with moves the dot": (
            '{{ with "" }}a{{ else with 2 }}{{ . }}{{ end }}{{ .System }}',
            "2S",
        ),
        "range counts": ("{{ range $i := 3 }}{{ $i }}{{ . }}{{ end }}", "001122"),
        "range gives indexes": ("{{ range $i, $m := .Messages }}{{ $i }}{{ end }}", "012"),
        "an empty range runs else": ("{{ range .Absent }}a{{ else }}b{{ end }}", "b"),
        "break leaves the inner range": (
            "{{ range 2 }}{{ range 5 }}{{ if . }}{{ break }}{{ end }}a{{ end }}b{{ end }}",
            "abab",
        ),
        "continue skips the rest": (
            "{{ range 3 }}{{ if eq . 1 }}{{ continue }}{{ end }}{{ . }}{{ end }}",
            "02",
        ),
        "assignment reaches out": ("{{ $x := 0 }}{{ range 3 }}{{ $x = . }}{{ end }}{{ $x }}", "2"),
        "a declaration shadows": ("{{ $x := 0 }}{{ if 1 }}{{ $x := 1 }}{{ end }}{{ $x }}", "0"),
        "else does not see the body's variables": (
            "{{ $x := 0 }}{{ if 0 }}{{ $x := 1 }}{{ else }}{{ $x }}{{ end }}",
            "0",
        ),
        "a piped value comes last": ('{{ "c" | print "a" ("B" | printf "%s") }}', "aBc"),
        "parentheses have fields": ("{{ (index .Messages 1).Content }}", "U"),
        "a missing key has no value": ("{{ .Absent }} {{ print .Absent }}", "<no value> <nil>"),
        "a definition has its own $": (
            '{{ define "a" }}{{ $ }}{{ end }}{{ template "a" 1 }}{{ block "b" 2 }}{{ . }}{{ end }}',
            "12",
        ),
        "and and or give a value": ('{{ and 1 0 2 }} {{ or 0 "" "x" }} {{ not "" }}', "0 x true"),
        "and and or stop early": ("{{ or 1 (len 1) }}{{ and 0 (len 1) }}", "10"),
        "eq takes several": ("{{ print (eq 1 2 1) (eq .Absent 1) }}", "true false"),
        "order holds": ('{{ print (lt "Z" "a") (ge 1.5 2.5) (le 2 2) }}', "true false true"),
        "strings are bytes": ('{{ len "é" }} {{ index "é" 0 }} {{ slice "éx" 2 }}', "2 195 x"),
        "half a character is replaced": ('{{ slice "é" 1 }}', "\ufffd"),
        "two halves rejoin": ('{{ slice "é" 0 1 }}{{ slice "é" 1 }}', "é"),
        "slices nest": ("{{ range slice (slice .Messages 1) 1 }}{{ .Content }}{{ end }}", "A"),
        "print spaces only non-strings": ('{{ print "a" 1 2 }}{{ println "b" "c" }}', "a1 2b c\n"),
        "escapers escape": (
            '{{ html "<\'" }} {{ js "<\\n" }} {{ urlquery "a é" }}',
            "&lt;&#39; \\u003C\\u000A a+%C3%A9",
        ),
        "json escapes markup": ('{{ json "<é>" }} {{ json 1e-7 }}', '"\\u003cé\\u003e" 1e-7'),
        "a misuse that never runs is harmless": ("{{ if 0 }}{{ len }}{{ 1 2 }}{{ end }}", ""),
    }
)
def test_a_template_prints_what_go_prints(source, expected):
    assert render(source) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('"%3d|%-3d|%03d|%+d|%#x|%b" 1 2 -3 4 255 5', "  1|2  |-03|+4|0xff|101"),
        ('"%c %q %U" 233 233 233', "é 'é' U+00E9"),
        ('"%4s|%.1s|%q|%x" "é" "éa" "a\\n" "hi"', '   é|é|"a\\n"|6869'),
        ('"%.2f %e %g %06.1f" 3.14159 1500.0 1e21 -1.5', "3.14 1.500000e+03 1e+21 -001.5"),
        ('"%t %T %v %#v %%" true 1.5 nil "a"', 'true float64 <nil> "a" %'),
        ('"%[2]d %[1]d" 1 2', "2 1"),
        ('"%*d|%.*f" 3 1 1 2.25', "  1|2.2"),
        ('"%d %s" "a"', "%!d(string=a) %!s(MISSING)"),
        ('"%" 1', "%!(NOVERB)%!(EXTRA int=1)"),
        ('"%[3]d" 1', "%!d(BADINDEX)"),
    ],
)
def test_printf_has_the_verbs_of_go(arguments, expected):
    assert render(f"{{{{ printf {arguments} }}}}") == expected


def test_dates_are_today_and_yesterday():
    before = date.today()
    today, yesterday = render("{{ currentDate }} {{ yesterdayDate }}").split()
    days = {before, date.today()}
    assert date.fromisoformat(today) in days
    assert date.fromisoformat(yesterday) + timedelta(days=1) in days


@pytest.mark.parametrize("function", ["print", "json", "html", "js", "urlquery", 'printf "%q"'])
def test_private_use_characters_pass_through_unescaped(function):
    assert "\U000f0001" in render(f'{{{{ {function} "\U000f0001" }}}}')


@table(
    {
        "an open action": ("a\n b{{ .X", "line 2, column 3: this {{ is never closed"),
        "a missing end": ("\n{{ if 1 }}\nx", "line 2, column 4: this {{ if }} has no"),
        "a stray end": ("{{ end }}", "line 1, column 4"),
        "two elses": ("{{ if 1 }}{{ else }}{{ else }}{{ end }}", "column 24"),
        "an unknown function": ("{{ upper 1 }}", "column 4: function 'upper'"),
        "a variable out of scope": ("{{ if $x := 1 }}{{ end }}{{ $x }}", "undefined variable"),
        "an operator": ("{{ if 1 == 1 }}{{ end }}", "compare with eq"),
        "a string in single quotes": ("{{ 'ab' }}", "double quotes"),
        "a bad escape": (r'{{ "a\q" }}', "column 6: invalid escape"),
        "a bad number": ("{{ 09 }}", "not a valid number"),
        "an open parenthesis": ("{{ (1 }}", "( is not closed"),
        "an open comment": ("{{/* a }}", "never closed"),
        "a no-break space": ("{{\xa0.X }}", "U+00A0"),
        "break outside a range": ("{{ break }}", "outside any range"),
        "a constant after a pipe": ("{{ 1 | 2 }}", "only a function"),
        "a call without a value": ('{{ template "a" }}', "needs a value"),
        "two definitions": ('{{ define "a" }}a{{ end }}' * 2, "defined twice"),
        "deep branches": ("{{ if 1 }}" * 5000, "levels deep"),
        "deep parentheses": ("{{ " + "(" * 5000 + " }}", "levels deep"),
    }
)
def test_an_invalid_template_is_refused_with_its_place(source, expected):
    with pytest.raises(TemplateError, match=r"line \d+, column \d+") as raised:
        GoTemplate(source)
    assert expected in str(raised.value)


@table(
    {
        "an unknown field": ("{{ range .Messages }}\n{{ .Text }}{{ end }}", "line 2, column 4"),
        "an index past the end": ("{{ index .Messages 3 }}", "out of range"),
        "unlike types": ("{{ eq 1 1.0 }}", "cannot compare int with float64"),
        "a range over text": ('{{ range "a" }}{{ end }}', "cannot iterate"),
        "an undefined template": ('{{ template "a" . }}', "not defined"),
        "an undeclared variable": ("{{ $x = 1 }}", "not declared"),
        "too many arguments": ("{{ len 1 2 }}", "too many arguments"),
        "endless recursion": ('{{ block "a" . }}{{ template "a" . }}{{ end }}', "too deeply"),
        "endless output": ('{{ range 99 }}{{ printf "%999999s" "" }}{{ end }}', "64 MB"),
        "a doubling string": (
            '{{ $x := "a" }}{{ range 99 }}{{ $x = print $x $x }}{{ end }}',
            "64 MB",
        ),
        "a huge width": ('{{ printf "%99999999999999999999999d" 1 }}', "width"),
    }
)
def test_a_failure_while_rendering_says_why(source, expected):
    with pytest.raises(TemplateError, match=re.escape(expected)):
        render(source)


def test_a_loop_that_prints_nothing_still_ends():
    with pytest.raises(TemplateError, match="cut off"):
        render("{{ range 99999999999 }}{{ end }}")


def test_the_deepest_nesting_allowed_renders():
    depth = values.MAX_NESTING
    assert render("{{ if 1 }}" * depth + "a" + "{{ end }}" * depth) == "a"
    assert render("{{ " + "print (" * depth + "1" + ")" * depth + " }}") == "1"
