from torchext.nn._mwer import MWERLoss as MWERLoss
