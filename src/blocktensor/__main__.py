from blocktensor_cli import _program

_program()
