"""Finds the simple commands in a script, by recursive descent that never backs up."""

import re

from stockade.shell.words import Invocation, Redirection, ShellSyntaxError, Word, WordReader

_END = r"(?=[ \t\n;&|()<>]|\Z)"
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+(#[^\n]*)?")
_RESERVED = re.compile(
    rf"(?:if|then|elif|else|fi|for|select|while|until|do|done|case|esac|in|function|coproc|\[\[|[{{}}!]){_END}"
)
_CLOSERS = ("then", "elif", "else", "fi", "do", "done", "esac", "}")
_TIME = re.compile(r"time(?:[ \t]+-p)?+(?=\(|[ \t]++[^-])")
_REDIRECTION = re.compile(r"([0-9]*+|\{\w++\})(<<<|<<-|<<|<&|<>|>>|>&|>\||<(?!\()|>(?!\())|()(&>>?)", re.ASCII)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(?:\[[^\]\s]{0,200}\])?\+?=", re.ASCII)
_SUBSCRIPT = re.compile(r"[A-Za-z_]\w*+\[", re.ASCII)
_COMMAND_IN_SUBSCRIPT = re.compile(r"\w\[[^\[\]]*?(?:\$\(|`)")
_FUNCTION_PARENTHESES = re.compile(r"\([ \t]*\)")
_TEST_OPERATOR = re.compile(r"&&|[|()]|[<>](?!\()")
_TEST_END = re.compile(rf"\]\]{_END}")
_LINE = re.compile(r"[^\n]*+\n?")
_CONTINUED_LINE = re.compile(r"(?:[^\n\\]|\\.?)*+\n?", re.DOTALL)


def simple_commands(text: str, first_line: int, depth: int) -> list[Invocation]:
    if "\0" in text:
        raise ShellSyntaxError("it holds a NUL byte", first_line + text.count("\n", 0, text.index("\0")))
    found: list[Invocation] = []
    _ScriptReader(text, first_line, depth, found).read_script()
    return found


class _ScriptReader(WordReader):
    def __init__(self, text: str, first_line: int, depth: int, found: list[Invocation]) -> None:
        super().__init__(text, first_line, depth, found)
        self._awaited_documents: list[Redirection] = []
        self._in_substitution = False

    def read_script(self) -> None:
        self._read_list()
        if self.position < len(self.text):
            raise self._unexpected()
        self._read_documents()

    def read_substitution(self) -> None:
        outside = self._awaited_documents, self._in_substitution
        self._awaited_documents, self._in_substitution = [], True
        self._read_list_until(")")
        if self._awaited_documents:
            raise self.error("a here-document has no text")
        self._awaited_documents, self._in_substitution = outside

    def _read_list(self) -> None:
        with self.nested():
            while True:
                self._skip_lines()
                if self.position >= len(self.text) or self.at((")", ";;", ";&")) or self._reserved() in _CLOSERS:
                    return
                self._read_pipeline()
                while self.take("&&") or self.take("||"):
                    self._skip_lines()
                    self._read_pipeline()
                if self.at((";;", ";&")) or not (self.take(";") or self.take("&") or self.at("\n")):
                    return

    def _read_list_until(self, *closers: str) -> str:
        self._read_list()
        return self._expect(*closers)

    def _read_pipeline(self) -> None:
        was_compound = self._read_command()
        while not self.at("||") and (self.take("|&") or self.take("|")):
            writer = self.found[-1] if self.found else None
            pipe = Redirection("|", Word("", self.line), writer=writer, has_other_writers=was_compound)
            self._skip_lines()
            start = len(self.found)
            was_compound = self._read_command()
            self._feed(start, pipe)

    def _read_command(self) -> bool:
        """Says whether it was a compound one."""
        while True:
            self._skip_blanks()
            if self.take_match(_TIME):
                self.found.append(Invocation(self.line, (Word("time", self.line),)))
            elif not (self._take_reserved("!") or self._take_reserved("coproc")):
                break
        start = len(self.found)
        if not self._read_compound():
            self._read_simple_command()
            return False
        end = len(self.found)
        redirections = []
        while redirection := self._read_redirection():
            redirections.append(redirection)
        if redirections and start == end:
            self.found.append(Invocation(self.line, redirections=tuple(redirections)))
        elif redirections:
            self.found[end - 1].redirections += tuple(redirections)
            self._feed(start, _stdin_among(redirections))
        return True

    def _read_compound(self) -> bool:
        if self.take("(("):
            self.read_arithmetic()
            return True
        if self.take("("):
            self._read_list_until(")")
            return True
        keyword = self._reserved()
        if not keyword:
            return False
        if keyword in _CLOSERS or keyword in ("in", "!", "coproc"):
            raise self._unexpected()
        self.take(keyword)
        if keyword == "{":
            self._read_list_until("}")
        elif keyword == "if":
            self._read_if()
        elif keyword in ("while", "until"):
            self._read_list_until("do")
            self._read_list_until("done")
        elif keyword in ("for", "select"):
            self._read_for()
        elif keyword == "case":
            self._read_case()
        elif keyword == "[[":
            self._read_test()
        else:
            self._expect_word()
            self._skip_blanks()
            self.take_match(_FUNCTION_PARENTHESES)
            self._read_function_body()
        return True

    def _read_if(self) -> None:
        closer = "elif"
        while closer == "elif":
            self._read_list_until("then")
            closer = self._read_list_until("fi", "elif", "else")
        if closer == "else":
            self._read_list_until("fi")

    def _read_for(self) -> None:
        self._skip_blanks()
        if self.take("(("):
            self.read_arithmetic()
        else:
            variable = self._expect_word()
            values = []
            self._skip_lines()
            if self._take_reserved("in"):
                while word := self._next_word():
                    self._check_stored_value(word)
                    values.append(word)
            self.found.append(Invocation(variable.line, assignments=(variable.text,), values=tuple(values)))
        self._skip_blanks()
        self.take(";")
        self._skip_lines()
        self._read_list_until("done" if self._expect("do", "{") == "do" else "}")

    def _read_case(self) -> None:
        self._expect_word()
        self._skip_lines()
        self._expect("in")
        self._skip_lines()
        while not self._take_reserved("esac"):
            self.take("(")
            self._expect_word()
            while self._expect(")", "|") == "|":
                self._expect_word()
            if self._read_list_until("esac", ";;&", ";;", ";&") == "esac":
                return
            self._skip_lines()

    def _read_test(self) -> None:
        words = [Word("test", self.line)]
        while True:
            if self._skip_blanks():
                raise self.error("a `#` inside `[[ ]]` is ambiguous")
            if self.take_match(_TEST_END):
                break
            if self.take("\n"):
                self._read_documents()
            elif not self.take_match(_TEST_OPERATOR):
                words.append(self._expect_word())
                self._check_stored_value(words[-1])
        self.found.append(Invocation(words[0].line, tuple(words)))

    def _read_function_body(self) -> None:
        self._skip_lines()
        if not (self.at("(") or self._reserved()):
            raise self._unexpected()
        with self.nested():
            self._read_command()

    def _read_simple_command(self) -> None:
        line = self.line
        words: list[Word] = []
        assignments: list[Word] = []
        redirections: list[Redirection] = []
        while True:
            if redirection := self._read_redirection():
                redirections.append(redirection)
                continue
            assignment = _ASSIGNMENT.match(self.text, self.position)
            if not (words or assignment) and _SUBSCRIPT.match(self.text, self.position):
                raise self.error("a command starts with an unclear `name[`")
            if not (word := self.read_word()):
                break
            if assignment:
                self._check_stored_value(word)
                if self.position == assignment.end() and self.take("("):
                    self._read_array()
            if assignment and not words:
                assignments.append(word)
            else:
                words.append(word)
        if len(words) == 1 and self.take_match(_FUNCTION_PARENTHESES):
            self._read_function_body()
        elif words or assignments or redirections:
            names = tuple(re.split(r"[\[+=]", each.text, maxsplit=1)[0] for each in assignments)
            stdin = _stdin_among(redirections)
            self.found.append(Invocation(line, tuple(words), names, tuple(redirections), stdin, tuple(assignments)))
        else:
            raise self._unexpected()

    def _read_array(self) -> None:
        self._skip_lines()
        while not self.take(")"):
            self._check_stored_value(self._expect_word())
            self._skip_lines()

    def _check_stored_value(self, word: Word) -> None:
        """Arithmetic on a value such as 'a[$(cmd)]' runs cmd, quoted or not."""
        if word.is_quoted and _COMMAND_IN_SUBSCRIPT.search(word.text):
            self.add_unknown_command()

    def _read_redirection(self) -> Redirection | None:
        self._skip_blanks()
        if not (match := self.take_match(_REDIRECTION)):
            return None
        redirection = Redirection(match[2] or match[4], self._expect_word(), match[1] or "")
        if redirection.operator in ("<<", "<<-"):
            if not redirection.target.is_literal:
                raise self.error("a here-document's delimiter is not a plain word")
            self._awaited_documents.append(redirection)
        return redirection

    def _read_documents(self) -> None:
        awaited, self._awaited_documents = self._awaited_documents, []
        for document in awaited:
            line, delimiter = self.line, document.target
            text, is_literal = self._read_document_text(delimiter, strips_tabs=document.operator == "<<-"), True
            if not delimiter.is_quoted:
                text, is_literal = self.reader_of(text, line).read_expanding_text()
            document.target = Word(text, line, is_literal)

    def _read_document_text(self, delimiter: Word, strips_tabs: bool) -> str:
        lines = []
        while (match := self.take_match(_LINE if delimiter.is_quoted else _CONTINUED_LINE)) and match[0]:
            line = match[0].lstrip("\t") if strips_tabs else match[0]
            whole = line if delimiter.is_quoted else line.replace("\\\n", "")
            if delimiter.text in (whole.removesuffix("\n"), whole.removesuffix("\n").lstrip("\t" * strips_tabs)):
                break
            if self._in_substitution and whole.startswith(delimiter.text) and ")" in whole:
                raise self.error("a here-document's delimiter must be alone on its line")
            lines.append(line)
        return "".join(lines)

    def _feed(self, start: int, stdin: Redirection | None) -> None:
        for command in self.found[start:]:
            command.stdin = command.stdin or stdin

    def _skip_blanks(self) -> bool:
        """Says whether they ended in a comment."""
        match = self.take_match(_BLANKS)
        return bool(match and match[1])

    def _skip_lines(self) -> None:
        self._skip_blanks()
        while self.take("\n"):
            self._read_documents()
            self._skip_blanks()

    def _reserved(self) -> str:
        match = _RESERVED.match(self.text, self.position)
        return match[0] if match else ""

    def _take_reserved(self, keyword: str) -> bool:
        return self._reserved() == keyword and self.take(keyword)

    def _next_word(self) -> Word | None:
        self._skip_blanks()
        return self.read_word()

    def _expect_word(self) -> Word:
        if not (word := self._next_word()):
            raise self._unexpected()
        return word

    def _expect(self, *tokens: str) -> str:
        self._skip_blanks()
        for token in tokens:
            if self.take(token) if token[0] in ");|" else self._take_reserved(token):
                return token
        raise self.error(f"`{tokens[0]}` is missing")

    def _unexpected(self) -> ShellSyntaxError:
        token = self._reserved() or self.text[self.position : self.position + 1]
        return self.error(f"{token!r} is unexpected" if token else "it ends too early")


def _stdin_among(redirections: list[Redirection]) -> Redirection | None:
    return next((each for each in reversed(redirections) if each.is_stdin), None)
