"""Walking the source of a Warp kernel, and of the functions that it calls."""

import ast
import builtins
import functools
import inspect
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import warp as wp

from covey.sim.kernels import forms, types
from covey.sim.kernels.lowering.arithmetic import FALSE, TRUE, Arithmetic
from covey.sim.kernels.lowering.arrays import Arrays, NeedsConstant, SharedTable, TensorArray, shape_of
from covey.sim.kernels.lowering.code import Code
from covey.sim.kernels.lowering.control import LEAVING, RESULT, RETURNING, RUNNING, SKIPPING, Control, Loop, Variables
from covey.sim.kernels.lowering.library import Library, each
from covey.sim.kernels.lowering.values import Scalar, Vec, is_known, kind_of_type, record_of

_SYMBOLS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "/", ast.Mod: "%"}
_SYMBOLS |= {ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"}
_SYMBOLS |= {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_OUTER = "the globals and the closure"


class Interpreter:
    def __init__(self, code: Code, form: int) -> None:
        self._form = np.int32(form)
        self._arithmetic = arithmetic = Arithmetic(code)
        self._control, self._arrays = Control(code, arithmetic), Arrays(code, arithmetic)
        self._library = Library(arithmetic)

    def launch(self, kernel: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """A shared array among the arguments holds one number, which takes its place."""
        self.call(kernel, [self._arrays.load(each) if getattr(each, "shared", False) else each for each in arguments])

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        definition, outer = _definition(function)
        parameters = (parameter.arg for parameter in definition.args.args)
        variables = RUNNING | dict(zip(parameters, arguments, strict=True)) | {_OUTER: outer}
        self._block(definition.body, variables)
        return variables.get(RESULT)

    def _block(self, statements: Sequence[ast.stmt], variables: Variables) -> None:
        for i, statement in enumerate(statements):
            if variables[SKIPPING] is FALSE:
                self._statement(statement, variables)
                continue

            def rest(inner: Variables, rest: Sequence[ast.stmt] = statements[i:]) -> None:
                inner |= RUNNING
                self._block(rest, inner)

            self._control.branch(variables, variables[SKIPPING], lambda inner: inner.update({SKIPPING: TRUE}), rest)
            return

    def _statement(self, statement: ast.stmt, variables: Variables) -> None:
        match statement:
            case ast.Assign([target], value):
                self._assign(target, self._value(value, variables), variables)
            case ast.AugAssign(ast.Name(name), operator, value):
                variables[name] = self._binary(operator, variables[name], self._value(value, variables))
            case ast.If(test, yes, no):
                sides = (functools.partial(self._block, side) for side in (yes, no))
                self._control.branch(variables, self._value(test, variables), *sides)
            case ast.Return(value):
                variables |= {} if value is None else {RESULT: self._value(value, variables)}
                variables |= dict.fromkeys((SKIPPING, LEAVING, RETURNING), TRUE)
            case ast.Break():
                variables |= dict.fromkeys((SKIPPING, LEAVING), TRUE)
            case ast.Continue():
                variables[SKIPPING] = TRUE
            case ast.While(test):
                self._loop(statement, test, lambda _: None, variables)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [_] | [_, _] as ends)):
                *_, variables[name], variables[f"{name} ends"] = np.int32(0), *(self._value(e, variables) for e in ends)

                def advance(inner: Variables) -> None:
                    inner[name] = self._arithmetic.binary("+", inner[name], np.int32(1))

                test = ast.Compare(ast.Name(name), [ast.Lt()], [ast.Name(f"{name} ends")])
                self._loop(statement, test, advance, variables)
            case ast.Expr(value):
                self._value(value, variables)
            case _:
                raise _unknown(statement)

    def _assign(self, target: ast.expr, value: Any, variables: Variables) -> None:
        match target:
            case ast.Name(name):
                variables[name] = value
            case ast.Tuple(targets):
                for part, each_value in zip(targets, value, strict=True):
                    self._assign(part, each_value, variables)
            case ast.Subscript(array, index):
                element = self._narrowed(self._value(array, variables), self._value(index, variables))
                self._arrays.store(element, value, self._control.mask)
            case _:
                raise _unknown(target)

    def _loop(self, node: ast.While | ast.For, test: ast.expr, advance: Any, variables: Variables) -> None:
        counter, limit = None, test
        for part in test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]:
            match part:
                case ast.Compare(ast.Name(name), [ast.Lt()], [bound]):
                    counter, limit = name, bound
        assigned, may_fall, leaves_early = _effects(node)
        loop = Loop(
            key=node,
            test=functools.partial(self._value, test),
            body=functools.partial(self._block, node.body),
            advance=advance,
            assigned=assigned,
            leaves_early=leaves_early,
            counter=counter,
            limit=functools.partial(self._value, limit),
            rises=counter not in may_fall,
        )
        self._control.loop(variables, loop)

    def _value(self, node: ast.expr, variables: Variables) -> Any:
        match node:
            case ast.Name(name):
                return variables[name] if name in variables else _constant(variables[_OUTER][name])
            case ast.Attribute(owner, name):
                held = self._value(owner, variables)
                if held is wp and hasattr(self._library, name):
                    return getattr(self._library, name)
                return shape_of(held) if isinstance(held, SharedTable | TensorArray) else _constant(getattr(held, name))
            case ast.Call(function, arguments, []):
                return self._apply(self._value(function, variables), [self._value(a, variables) for a in arguments])
            case ast.Subscript(owner, index):
                return self._item(self._value(owner, variables), self._value(index, variables))
            case ast.Constant(value):
                return _constant(value)
            case ast.BinOp(left, operator, right):
                return self._binary(operator, self._value(left, variables), self._value(right, variables))
            case ast.Compare(left, [comparison], [right]):
                compare = functools.partial(self._arithmetic.compare, _SYMBOLS[type(comparison)])
                found = each(compare, self._value(left, variables), self._value(right, variables))
                return functools.reduce(self._arithmetic.both, found) if type(found) is Vec else found
            case ast.UnaryOp(ast.USub(), operand):
                return each(self._arithmetic.negative, self._value(operand, variables))
            case ast.UnaryOp(ast.Not(), operand):
                return self._arithmetic.invert(self._value(operand, variables))
            case ast.BoolOp(logic, operands):
                return self._logic(FALSE if isinstance(logic, ast.And) else TRUE, operands, variables)
            case ast.Tuple(parts):
                return tuple(self._value(part, variables) for part in parts)
        raise _unknown(node)

    def _logic(self, decisive: Scalar, operands: Sequence[ast.expr], variables: Variables) -> Scalar:
        """The first operand that is `decisive` settles it."""
        first = self._value(operands[0], variables)
        if len(operands) == 1:
            return first
        sides = [
            lambda found: found.update({RESULT: self._logic(decisive, operands[1:], variables)}),
            lambda found: found.update({RESULT: decisive}),
        ]
        self._control.branch(outcome := {}, first, *(sides[::-1] if decisive else sides))  # type: ignore[var-annotated]
        return outcome[RESULT]

    def _binary(self, operator: ast.operator, a: Any, b: Any) -> Any:
        return each(functools.partial(self._arithmetic.binary, _SYMBOLS[type(operator)]), a, b)

    def _item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, tuple):
            if not is_known(index):
                raise NeedsConstant(index)
            return owner[index]
        array = self._narrowed(owner, index)
        return array if array.axes else self._arrays.load(array)

    def _narrowed(self, array: Any, index: Any) -> Any:
        return functools.reduce(self._arrays.narrowed, index if type(index) is tuple else [index], array)

    def _apply(self, function: Any, arguments: Sequence[Any]) -> Any:
        if isinstance(function, wp.Function):
            if function.func is None:
                raise NotImplementedError(f"lowering/library.py lacks wp.{function.key}")
            if function.key == forms.form.key:
                return self._form
            return self._narrowed(*arguments) if function.key == types.row.key else self.call(function.func, arguments)
        if hasattr(function, "cls"):
            return record_of(function)(*arguments)
        if not isinstance(function, type):
            return function(*arguments)
        kind = kind_of_type(function)
        if (length := getattr(function, "_length_", 1)) == 1:
            return self._arithmetic.cast(arguments[0], kind)
        return Vec(arguments if len(arguments) == length else (arguments or [kind(0)]) * length)


def _constant(value: Any) -> Any:
    """Python's numbers as Warp reads them."""
    if type(value) is int:
        return np.int32(value) if abs(value) < 2**31 else np.uint64(value)
    return kind_of_type(type(value))(value) if type(value) in (bool, float) else value


@functools.cache
def _definition(function: Any) -> tuple[ast.FunctionDef, dict[str, Any]]:
    """Its source, and what else its names can mean."""
    code = function.__code__
    closure = inspect.getclosurevars(function).nonlocals if code.co_freevars else {}
    return _definitions(code.co_filename)[code.co_name], vars(builtins) | function.__globals__ | dict(closure)


@functools.cache
def _definitions(file: str) -> dict[str, ast.FunctionDef]:
    module = ast.parse("".join(linecache.getlines(file)))
    outer = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    return {node.name: node for top in outer for node in (top, *top.body) if isinstance(node, ast.FunctionDef)}


@functools.cache
def _effects(loop: ast.While | ast.For) -> tuple[set[str], set[str], bool]:
    """The names that it assigns to, those of them that may fall, and whether it can be left in mid-round."""
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    targets = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    steps = [n.target for n in nodes if isinstance(n, ast.AugAssign) and ast.unparse(n).endswith(" += 1")]
    own = {loop.target.id} if isinstance(loop, ast.For) and isinstance(loop.target, ast.Name) else set()
    leaves = any(isinstance(node, ast.Break | ast.Return) for node in nodes)
    return {node.id for node in targets} | own, {node.id for node in targets if node not in steps}, leaves


def _unknown(node: ast.AST) -> NotImplementedError:
    return NotImplementedError(f"a kernel cannot be put in lanes with: {ast.unparse(node)}")
