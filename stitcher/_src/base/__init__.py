"""What every subpackage uses: the types of segments and batches, errors, trees and checks."""
