import sys

from blocktensor_cli import main

sys.exit(main())
