"""What each command does, apart from parsing its arguments and printing. `blocktensor_cli` imports only this layer.

Each command is a module with one function, which takes plain arguments and returns a typed result. It checks what it
can before it downloads a model or imports transformers, and its error messages name the command's flags.
"""
